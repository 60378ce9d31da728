//! Linker options for the shared library.

use std::env;
use std::path::PathBuf;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // This keeps the C functions of dependencies out of the library's exports.
        println!("cargo::rustc-link-arg-cdylib=-Wl,--exclude-libs,ALL");
    }
    if env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|toolchain| toolchain == "msvc") {
        // `waste.exe` and `waste.dll` would both write their debug symbols to `waste.pdb`, and the
        // linker fails if the two run at the same time.
        let folder = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
        println!("cargo::rustc-link-arg-cdylib=/PDB:{}", folder.join("libwaste.pdb").display());
    }
}
