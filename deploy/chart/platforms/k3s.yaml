# k3s and RKE2 create the RuntimeClass nvidia themselves, and restore it.
runtimeClass:
  create: false
