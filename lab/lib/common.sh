# shellcheck shell=bash
# Where the lab lives, and how its scripts fail.

lab_source=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
lab_home=$(realpath --canonicalize-missing "${GPULET_LAB_HOME:-$lab_source/../.lab}")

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

is_installed() {
  [[ -e $(part_folder "$1")/.complete ]]
}
