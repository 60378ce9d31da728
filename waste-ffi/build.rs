//! Linker options for the shared library.

use std::env;
use std::path::PathBuf;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // This keeps the C functions of dependencies out of the library's exports.
        println!("cargo::rustc-link-arg-cdylib=-Wl,--exclude-libs,ALL");
        // The SONAME has no version, because the C API never breaks. It is also the name of the
        // file that Cargo writes, so a program loads that file without a link being installed.
        // `rustc-link-arg-cdylib` would give the name to libraries that depend on this crate too.
        println!("cargo::rustc-link-arg=-Wl,-soname,libwaste.so");
    }
    if env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|toolchain| toolchain == "msvc") {
        // `waste.exe` and `waste.dll` would both write their debug symbols to `waste.pdb`, and the
        // linker fails if the two run at the same time.
        let folder = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
        println!("cargo::rustc-link-arg-cdylib=/PDB:{}", folder.join("libwaste.pdb").display());
    }
}
