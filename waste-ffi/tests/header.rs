//! The header is what the code says.

use std::fs;

#[test]
fn the_committed_header_is_the_generated_one() {
    let mut config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
    let version = env!("CARGO_PKG_VERSION");
    config.after_includes = Some(format!("\n#define WASTE_VERSION_STRING \"{version}\""));
    let mut header = Vec::new();
    let builder = cbindgen::Builder::new().with_config(config).with_src("src/lib.rs");
    builder.generate().unwrap().write(&mut header);
    let header = String::from_utf8(header).unwrap();
    if std::env::var_os("WASTE_BLESS").is_some() {
        fs::write("include/waste.h", &header).unwrap();
    }
    assert!(fs::read_to_string("include/waste.h").unwrap().lines().eq(header.lines()));

    let parts = version.split('.').map(|part| part.parse::<i32>().unwrap());
    assert_eq!(parts.fold(0, |number, part| 100 * number + part), waste::WASTE_VERSION_NUMBER);
}
