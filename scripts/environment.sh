# What the scripts share. Sourcing this moves to the project's root and enters its virtual environment, which it makes
# if need be: .venv, or the folder that TRILITH_VENV names. PYTHON chooses the interpreter of a new one.

cd "$(dirname "${BASH_SOURCE[0]}")/.."
venv=${TRILITH_VENV:-.venv}
if [ ! -f "$venv/bin/activate" ]; then
  "${PYTHON:-python3}" -c 'import sys; sys.version_info >= (3, 11) or sys.exit("trilith needs Python 3.11 or later: set PYTHON")'
  "${PYTHON:-python3}" -m venv "$venv"
fi
source "$venv/bin/activate"
# An environment records where it was made. Once it has moved, pip would install into some other Python.
if [ ! "$VIRTUAL_ENV" -ef "$venv" ]; then
  echo "The virtual environment $venv was made at $VIRTUAL_ENV, and cannot be moved: delete it, and run this again." >&2
  exit 1
fi

# An editable install records each module's path, so it breaks when a module becomes a package or the reverse.
sources_are_in_place() {
  local path
  [ -f "$1" ] || return
  while read -r path; do
    [ -f "$path" ] || return
  done <"$1"
}

# install_trilith [EXTRAS]: an editable install, done again only when the build's inputs change or a module goes.
install_trilith() {
  local stamp=$VIRTUAL_ENV/trilith-installed${1:+-$1} sources=$VIRTUAL_ENV/trilith-sources extras=${1:-} inputs extra
  inputs=$(pwd -P && cksum pyproject.toml CMakeLists.txt launcher/*)
  if [ ! -f "$stamp" ] || [ "$(cat "$stamp")" != "$inputs" ] || ! sources_are_in_place "$sources"; then
    echo "Installing trilith into $VIRTUAL_ENV. The first time takes some minutes." >&2
    rm -f "$VIRTUAL_ENV"/trilith-installed*
    python -m pip install --quiet --disable-pip-version-check --editable ".${1:+[$1]}"
    find python dialect language passes lowering -name '*.py' >"$sources"
    echo "$inputs" >"$VIRTUAL_ENV/trilith-installed"
    for extra in $extras ${extras//,/ }; do
      echo "$inputs" >"$VIRTUAL_ENV/trilith-installed-$extra"
    done
  fi
}
