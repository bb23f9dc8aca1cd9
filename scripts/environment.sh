# What the scripts share. Sourcing this moves to the project's root and enters its virtual environment, which it makes
# if need be: .venv, or the folder that TRILITH_VENV names. PYTHON chooses the interpreter of a new one.

cd "$(dirname "${BASH_SOURCE[0]}")/.."
venv=${TRILITH_VENV:-.venv}
if [ ! -f "$venv/bin/activate" ]; then
  "${PYTHON:-python3}" -c 'import sys; sys.version_info >= (3, 11) or sys.exit("trilith needs Python 3.11 or later: set PYTHON")'
  "${PYTHON:-python3}" -m venv "$venv"
fi
source "$venv/bin/activate"

# install_trilith [EXTRAS]: an editable install, done again only when the build's own inputs have changed.
install_trilith() {
  local stamp=$VIRTUAL_ENV/trilith-installed${1:+-$1} inputs
  inputs=$(pwd -P && cksum pyproject.toml CMakeLists.txt launcher/*)
  if [ ! -f "$stamp" ] || [ "$(cat "$stamp")" != "$inputs" ]; then
    echo "Installing trilith into $VIRTUAL_ENV. The first time takes some minutes." >&2
    rm -f "$VIRTUAL_ENV"/trilith-installed*
    python -m pip install --quiet --disable-pip-version-check --editable ".${1:+[$1]}"
    echo "$inputs" >"$VIRTUAL_ENV/trilith-installed"
    echo "$inputs" >"$stamp"
  fi
}
