# shellcheck shell=bash
# One certificate, key and administrator's token, made anew for each lab.

create_credentials() {
  local token
  mkdir --mode 700 "$LAB_DIR/pki"
  openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out "$LAB_DIR/pki/key.pem"
  openssl req -x509 -key "$LAB_DIR/pki/key.pem" -days 30 -subj /CN=lab \
    -addext "subjectAltName=IP:$LAB_API_IP,IP:$LAB_NODE_IP,IP:127.0.0.1" \
    -out "$LAB_DIR/pki/cert.pem"

  token=$(openssl rand -hex 24)
  echo "$token,lab-admin,lab-admin,system:masters" >"$LAB_DIR/pki/tokens.csv"
  install --mode 600 /dev/stdin "$KUBECONFIG" <<KUBECONFIG
apiVersion: v1
kind: Config
clusters:
  - name: lab
    cluster:
      server: https://$LAB_API_IP
      certificate-authority: $LAB_DIR/pki/cert.pem
users:
  - name: lab-admin
    user:
      token: "$token"
contexts:
  - name: lab
    context:
      cluster: lab
      user: lab-admin
current-context: lab
KUBECONFIG
}
