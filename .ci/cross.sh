# shellcheck shell=bash
# What the scripts for other platforms share. They run on Debian on x86-64.
#
# WASTE_CROSS names the folder that keeps other targets' standard libraries when rustup cannot
# supply them.

rust_version=$(rustc --version | cut -d' ' -f2)
sysroot=${WASTE_CROSS:-$HOME/.cache/waste-cross}/$rust_version
library=$sysroot/lib/rustlib/src/rust/library
# These would replace a target's own flags, which name the sysroot.
unset RUSTFLAGS RUSTDOCFLAGS

install_packages() {
    local package missing=() root=()
    for package in "$@"; do
        if [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) != installed ]]; then
            missing+=("$package")
        fi
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || root=(sudo)
    "${root[@]}" apt-get update -qq
    "${root[@]}" apt-get install -qq -y --no-install-recommends "${missing[@]}"
}

# The standard library must match the compiler exactly, and conda-forge has only the sources for
# every version. The marker is written last, so an interrupted build is taken up again.
build_std() {
    local how=$1 target=$2 out=$sysroot/lib/rustlib/$2/lib object
    if [[ ! -d $sysroot/conda-meta || ! -d $library ]]; then
        micromamba create -q -y -p "$sysroot" -c conda-forge --no-deps "rust-src=$rust_version"
    fi
    RUSTC_BOOTSTRAP=1 RUSTFLAGS=-Zforce-unstable-if-unmarked CARGO_PROFILE_RELEASE_DEBUG=0 \
        cargo "$how" --quiet --release --locked --target "$target" --target-dir "$sysroot/build" \
        --manifest-path "$library/sysroot/Cargo.toml" --features backtrace,panic-unwind
    mkdir -p "$out"
    cp "$sysroot/build/$target"/release/deps/lib*.r* "$out"
    if [[ $target == *-windows-gnu ]]; then
        for object in rsbegin rsend; do
            RUSTC_BOOTSTRAP=1 rustc --target "$target" --emit=obj -o "$out/$object.o" \
                "$library/rtstartup/$object.rs"
        done
    fi
    rm -r "$sysroot/build"
    touch "$sysroot/$target.built"
}

# install_std build|check TARGET
install_std() {
    local target=$2 name=${2//-/_}
    [[ -d $(rustc --print target-libdir --target "$target") ]] && return
    if [[ ! -e $sysroot/$target.built ]]; then
        timeout 60 rustup target add "$target" 2>/dev/null && return
        echo "Building the standard library for $target in $sysroot"
        build_std "$@"
    fi
    export "CARGO_TARGET_${name^^}_RUSTFLAGS=--sysroot $sysroot"
    export "CARGO_TARGET_${name^^}_RUSTDOCFLAGS=--sysroot $sysroot"
}
