# shellcheck shell=bash
# Where the lab lives, and how its scripts fail.

lab_source=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
lab_home=$(realpath --canonicalize-missing "${GPULET_LAB_HOME:-$lab_source/../.lab}")
# The first node's $LAB_DIR. Each added node has its own under nodes/, named by its number.
first_node_dir=/run/lab

die() {
  echo "lab: $*" >&2
  exit 1
}

# require PROGRAM WHERE_TO_GET_IT
require() {
  command -v "$1" >/dev/null || die "$1 is not on PATH; install $2"
}

# Prints the folder that lab/PART/build fills. Its name carries a digest of the recipe, so that an
# edit causes a rebuild and checkouts of different commits can share one home.
part_folder() {
  local part=$1 digest
  digest=$(cd "$lab_source" &&
    find "$part" lib/packages.sh -maxdepth 1 -xtype f | LC_ALL=C sort | xargs cat | sha256sum)
  echo "$lab_home/$part-${digest:0:12}"
}

# Sets the variables that tell the lab's scripts which added node they act on.
choose_added_node() {
  [[ ${1:-} == [2-9] ]] || die "the number of an added node is 2 to 9, not '${1:-}'"
  [[ ${LAB_DIR:-} == "$first_node_dir" ]] || die "${0##*/} works only on the first node of lab/run"
  export NODE_NAME=lab-$1 LAB_NODE_IP=10.203.$1.2 LAB_DIR=$first_node_dir/nodes/$1
}

is_installed() {
  [[ -e $(part_folder "$1")/.complete ]]
}
