//! The C examples against both libraries, on the tiny Kimi K3.
#![cfg(target_os = "linux")]

use std::path::PathBuf;
use std::process::Command;

/// Cargo puts the libraries beside this test.
fn library(name: &str) -> PathBuf {
    std::env::current_exe().unwrap().with_file_name(name)
}

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let notices = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && notices.is_empty(), "{command:?}: {notices}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}

#[test]
fn the_examples_build_without_warnings_and_run_alike_on_both_libraries() {
    let dir = PathBuf::from(std::env::var_os("WASTE_FIXTURES").unwrap()).join("generated/tiny-k3");
    let (picture, scratch) = (dir.join("vision/rgb.png"), tempfile::tempdir().unwrap());
    let cases = [
        ("plan", &[][..], "needs "),
        ("text", &["Yes or no?", r#"root ::= "maybe""#], "maybe<|end_of_msg|>\nlog probability -"),
        ("image", &[picture.to_str().unwrap()], "the image took 6 of"),
    ];
    for (name, arguments, expected) in cases {
        let [first, second] = ["libwaste.a", "libwaste.so"].map(|file| {
            let (program, mut cc) = (scratch.path().join(name), Command::new("cc"));
            cc.args([
                "-std=c11",
                "-Wall",
                "-Wextra",
                "-pedantic",
                "-Iinclude",
                &format!("examples/{name}.c"),
            ]);
            output(cc.arg(library(file)).args(["-lm", "-lpthread", "-ldl", "-o"]).arg(&program));
            output(Command::new(program).arg(dir.join("container-vq3r")).args(arguments))
        });
        assert!(first.contains(expected) && first == second, "{first}");
    }
    output(Command::new("c++").args(["-Wall", "-fsyntax-only", "-xc++", "include/waste.h"]));
}
