#!/usr/bin/env bash
# Puts Windows builds of Python, Node and git, and a Wine prefix, into a folder: set_up.sh FOLDER
# Needs Debian's wine, wine64, gcc-mingw-w64-x86-64-win32 and libz-mingw-w64-dev, and micromamba.
set -euo pipefail
tests=$(realpath "$(dirname "$0")/..")
rm -rf "$1"
mkdir -p "$1"
cd "$1"

micromamba create --yes --prefix "$PWD/python" --platform win-64 -c conda-forge python=3.14 >/dev/null
micromamba create --yes --prefix "$PWD/node" --platform win-64 -c conda-forge nodejs=22 >/dev/null
python3 -m pip install --quiet --target python/Lib/site-packages --platform win_amd64 --python-version 3.14 \
  --only-binary :all: -r "$tests/requirements.txt" colorama

# Git is built from Debian's source package. It comes without a shell, so it runs no hooks and cannot clone.
mkdir -p git/bin source/lists/partial
cd source
apt-get indextargets --format 'deb-src $(REPO_URI) $(RELEASE) main' 'Label: Debian' | sort -u >sources.list
apt=(apt-get -qq -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=- -o "Dir::State::Lists=$PWD/lists"
  -o "Dir::Cache=$PWD")
"${apt[@]}" update
"${apt[@]}" source --download-only git
tar --extract --file git_*.orig.tar.xz --strip-components 1
for header in NTSecAPI Psapi tlHelp32; do  # Windows ignores the case of their names.
  echo "#include <${header,,}.h>" >"$header.h"
done
tool=x86_64-w64-mingw32
make --silent --jobs "$(nproc)" git.exe uname_S=MINGW uname_R=3 MSYSTEM=MINGW64 CC=$tool-gcc AR=$tool-ar \
  RC="$tool-windres -O coff" CFLAGS=-w LDFLAGS=-static USE_LIBPCRE= USE_GETTEXT_SCHEME= \
  NO_OPENSSL=1 NO_CURL=1 NO_ICONV=1 NO_GETTEXT=1 NO_EXPAT=1
mv git.exe ../git/bin
cd ..
rm -rf source

WINEPREFIX=$PWD/prefix WINEDEBUG=-all wine winecfg -v win10
