//! How C programs link to the libraries and load the shared one.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

const PROGRAM: &str = r#"
#include <stdio.h>
#include "waste.h"
int main(void) { return fputs(waste_version(), stdout) < 0; }
"#;

/// Cargo puts the libraries beside this test.
fn library(name: &str) -> PathBuf {
    std::env::current_exe().unwrap().with_file_name(name)
}

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// A C program that prints the library's version, in a folder with a `lib` folder beside it.
struct Project(TempDir);

impl Project {
    fn new() -> Self {
        let project = Self(tempfile::tempdir().unwrap());
        fs::create_dir(project.path("lib")).unwrap();
        fs::write(project.path("main.c"), PROGRAM).unwrap();
        project
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Puts one of this build's libraries in `lib`, in place of any that is there.
    fn install(&self, name: &str) {
        let path = self.path("lib").join(name);
        let _ = fs::remove_file(&path);
        std::os::unix::fs::symlink(library(name), path).unwrap();
    }

    fn cc(&self, arguments: &str) {
        let include = Path::new(env!("CARGO_MANIFEST_DIR")).join("include");
        let mut cc = Command::new("cc");
        output(cc.current_dir(&self.0).arg("-I").arg(include).args(arguments.split(' ')));
    }

    /// Runs the program, without the library path that Cargo gives to tests.
    fn command(&self) -> Command {
        let mut command = Command::new(self.path("main"));
        command.current_dir(&self.0).env_remove("LD_LIBRARY_PATH");
        command
    }

    fn assert_runs(&self) {
        assert_eq!(output(&mut self.command()), env!("CARGO_PKG_VERSION"));
    }
}

#[test]
fn a_program_runs_with_the_static_library() {
    let project = Project::new();
    project.install("libwaste.a");
    project.cc("main.c lib/libwaste.a -lm -lpthread -ldl -o main");
    project.assert_runs();
}

#[test]
fn a_program_loads_the_shared_library_with_no_other_file_installed() {
    let project = Project::new();
    project.install("libwaste.so");
    project.cc("main.c -Llib -lwaste -Wl,-rpath,$ORIGIN/lib -o main");
    project.assert_runs();
}

#[test]
fn a_program_records_the_soname_and_not_the_path_that_it_was_linked_with() {
    let project = Project::new();
    project.install("libwaste.so");
    project.cc("main.c lib/libwaste.so -o main");
    fs::rename(project.path("lib"), project.path("moved")).unwrap();
    let version = output(project.command().env("LD_LIBRARY_PATH", project.path("moved")));
    assert_eq!(version, env!("CARGO_PKG_VERSION"));
}

#[test]
fn a_program_that_was_linked_to_a_library_without_a_soname_loads_this_one() {
    for link in ["-Llib -lwaste -Wl,-rpath,$ORIGIN/lib", "lib/libwaste.so"] {
        let project = Project::new();
        let stub = r#"const char *waste_version(void) { return "old"; }"#;
        fs::write(project.path("old.c"), stub).unwrap();
        project.cc("-shared -fPIC old.c -o lib/libwaste.so");
        project.cc(&format!("main.c {link} -o main"));
        assert_eq!(output(&mut project.command()), "old");
        project.install("libwaste.so");
        project.assert_runs();
    }
}

#[test]
fn the_shared_library_exports_the_header_s_functions_and_no_others() {
    let symbols =
        output(Command::new("nm").args(["-Dj", "--defined-only"]).arg(library("libwaste.so")));
    let mut exported: Vec<_> = symbols.lines().collect();
    let code = include_str!("../include/waste.h")
        .lines()
        .filter(|line| !line.starts_with(['/', ' ', '#']));
    let names = code.filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next());
    let mut declared: Vec<_> = names.filter(|name| name.starts_with("waste_")).collect();
    exported.sort_unstable();
    declared.sort_unstable();
    assert_eq!((exported.len(), exported), (38, declared));
}
