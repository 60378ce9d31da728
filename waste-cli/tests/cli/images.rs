//! `--image` and `/image`.

use std::fs;

use waste_model::testing;

use crate::conversations::chat;
use crate::support::{CommandExt, Sandbox};

/// A sandbox whose model has a tower, with the images `a b.tga` and `cut.tga`.
fn sandbox() -> Sandbox {
    let (sandbox, file) = (Sandbox::new(), testing::bitmap([112, 112], 1));
    let model = testing::vision_container();
    for item in fs::read_dir(&model).unwrap().map(Result::unwrap) {
        fs::copy(item.path(), sandbox.path("m").join(item.file_name())).unwrap();
    }
    fs::write(sandbox.path("a b.tga"), &file).unwrap();
    fs::write(sandbox.path("cut.tga"), &file[..99]).unwrap();
    sandbox
}

#[test]
fn each_image_adds_the_positions_that_are_announced() {
    let sandbox = sandbox();
    let tokens = |options: &[&str]| {
        let reply = sandbox.waste(&["run", "m", "Hi", "-n=1", "--json"]).args(options).json();
        reply["prompt_tokens"].as_u64().unwrap()
    };
    let [none, one, two] = [0, 1, 2].map(|count| tokens(&["--image", "a b.tga"].repeat(count)));
    assert_eq!((one - none, two - one), (3 + 13 + 16, one - none));
    assert_eq!(one - tokens(&["--image", "a b.tga", "--max-patches", "16"]), 12);
    let notices = sandbox.waste(&["eval", "m", "Hi", "--image", "a b.tga"]).exits(0).stderr;
    assert!(String::from_utf8(notices).unwrap().contains("112 × 112 pixels take 16 positions"));
    assert!(sandbox.waste(&["plan", "m", "--json"]).json()["vision_bytes"].as_u64().unwrap() > 0);
}

#[test]
fn a_bad_image_is_named_with_its_cause() {
    let sandbox = sandbox();
    for (options, naming) in [
        (&["--image=cut.tga"][..], "cut.tga: cannot read this TGA image: the file is cut short"),
        (&["--image=m/chat.json"], "chat.json: not a PNG"),
        (&["--image=absent.png"], "absent.png"),
        (&["--image=a b.tga", "--ctx=16"], "--max-patches"),
    ] {
        sandbox.waste(&["run", "m", "Hi"]).args(options).fails(1, naming);
    }
    Sandbox::new().waste(&["run", "m", "Hi", "--image=m/chat.json"]).fails(1, "takes no images");
}

#[test]
fn a_chat_takes_an_image_at_any_point_and_a_bad_one_changes_nothing() {
    let sandbox = sandbox();
    let ids = |input: &str, options: &[&str]| {
        let (turns, notices) = chat(&sandbox, input.as_bytes(), options);
        (
            Vec::from_iter(
                turns.iter().map(|turn| (turn["ids"].clone(), turn["prompt_tokens"].clone())),
            ),
            notices,
        )
    };
    let (plain, seeing) =
        (ids("One\nTwo\nThree\n", &[]).0, ids("One\n/image 'a b.tga'\nTwo\nThree\n", &[]).0);
    assert!(plain[0] == seeing[0] && plain[1].1 != seeing[1].1 && plain[2].1 == seeing[2].1);
    let (turns, notices) = ids("One\n/image cut.tga\n/image\nTwo\nThree\n", &[]);
    assert!(turns == plain && notices.contains("cut short") && notices.contains("needs the name"));
    assert_eq!(ids("/reset\nOne\n", &["--image=a b.tga"]).0, plain[..1]);

    let (turns, notices) = ids("/image a b.tga\nOne\nOne\n", &["--ctx=40"]);
    assert!(turns == plain[..1] && notices.contains("images of that message are dropped"));

    let floor = sandbox.waste(&["plan", "m", "--json"]).json()["floor_bytes"].to_string();
    let (turns, notices) = ids("/image a b.tga\nOne\n", &["--budget", &floor]);
    assert!(turns == plain[..1] && notices.contains("images need a --budget above"));
}

#[test]
fn a_path_works_as_it_is_typed_or_dragged() {
    let sandbox = sandbox();
    let url = format!("file://{}", sandbox.path("a%20b.tga").display());
    let paths =
        ["~/a b.tga", r"a\ b.tga", "'a b.tga' ", "\"~/a b.tga\"", &url, r"a\ b.tga 'a b.tga'"];
    let mut command = sandbox.waste(&["chat", "m"]);
    command.env("HOME", sandbox.path(""));
    let input = paths.map(|path| format!("/image {path}\n")).concat();
    let output = assert_cmd::Command::from_std(command).write_stdin(input).output().unwrap();
    let notices = String::from_utf8(output.stderr).unwrap();
    assert_eq!(notices.matches("112 × 112 pixels").count(), 7, "{notices}");
}

#[test]
fn images_that_the_budget_has_no_room_for_are_refused() {
    let sandbox = sandbox();
    fs::write(sandbox.path("large.tga"), testing::bitmap([448, 448], 1)).unwrap();
    let plan = sandbox.waste(&["plan", "m", "--json"]).json();
    let [floor, vision] = ["floor_bytes", "vision_bytes"].map(|key| plan[key].as_u64().unwrap());
    let budget = format!("--budget={}", floor + vision + (20 << 20));
    let mut run = sandbox.waste(&["run", "m", "Hi", "-q", "--max-patches=1024", &budget]);
    run.args(["--image=large.tga"; 18]).fails(1, "no room for 256 more positions of images; --ctx");
}
