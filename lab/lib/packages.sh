# shellcheck shell=bash
# Unpacks Debian and conda-forge packages into a folder, leaving the system's own as they are.
# Indexes and archives go to $LAB_DOWNLOADS, which lab/install makes and removes.

# unpack_conda FOLDER [OPTION...] PACKAGE...
unpack_conda() {
  local folder=$1
  shift
  MAMBA_ROOT_PREFIX=$LAB_DOWNLOADS/mamba CONDA_PKGS_DIRS=$LAB_DOWNLOADS/mamba/pkgs \
    micromamba create --quiet --yes --prefix "$folder" \
    --override-channels --channel conda-forge "$@"
}

# unpack_debian FOLDER SUITE PACKAGE...
unpack_debian() {
  local folder=$1 suite=$2 apt_home=$LAB_DOWNLOADS/apt-$2 package
  shift 2
  [[ -d $apt_home ]] || fetch_debian_index "$apt_home" "$suite"
  mkdir -p "$folder"
  for package; do
    (cd "$apt_home" && apt-get -qq --config-file apt.conf download "$package")
    dpkg-deb --extract "$apt_home/${package}_"*.deb "$folder"
  done
}

fetch_debian_index() {
  local apt_home=$1 suite=$2 mirror
  mirror=$(debian_mirror)
  [[ $mirror ]] || die "apt has no Debian source; the lab needs a Debian host"
  mkdir -p "$apt_home"/{lists/partial,cache,sources.list.d}
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" \
    >"$apt_home/sources.list"
  # The hooks that are cleared would act on the system's own caches.
  cat >"$apt_home/apt.conf" <<CONF
Dir::Etc::SourceList "$apt_home/sources.list";
Dir::Etc::SourceParts "$apt_home/sources.list.d";
Dir::State::Lists "$apt_home/lists";
Dir::State::Status "/dev/null";
Dir::Cache "$apt_home/cache";
APT::Sandbox::User "$(id --user --name)";
#clear APT::Update;
CONF
  apt-get -qq --config-file "$apt_home/apt.conf" --error-on=any update
}

# Prints the address from which apt gets this system's own release.
debian_mirror() {
  local codename
  codename=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
  # shellcheck disable=SC2016  # apt expands these fields
  apt-get indextargets --no-release-info --format '$(REPO_URI)' \
    "Release: $codename" 'Component: main' 'Created-By: Packages' | sed -n 1p
}
