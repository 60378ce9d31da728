use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

use super::*;

fn styled<'a>(pieces: impl IntoIterator<Item = &'a str>) -> String {
    let (mut styler, mut out) = (Styler::new(), String::new());
    pieces.into_iter().for_each(|piece| styler.push(piece, &mut out));
    styler.finish(&mut out);
    out
}

/// Reads the output as a terminal would: each character, with the parameters that are set for it.
fn cells(output: &str) -> Vec<(char, Vec<u8>)> {
    let mut parts = output.split('\x1b');
    let mut cells = Vec::from_iter(parts.next().unwrap().chars().map(|c| (c, Vec::new())));
    for part in parts {
        let (parameters, text) = part.strip_prefix("[0").unwrap().split_once('m').unwrap();
        let parameters = Vec::from_iter(parameters.split(';').skip(1).map(|p| p.parse().unwrap()));
        cells.extend(text.chars().map(|c| (c, parameters.clone())));
    }
    cells
}

fn visible(output: &str) -> String {
    cells(output).into_iter().map(|(character, _)| character).collect()
}

/// The output with `<1;3>` in place of the sequence that sets those parameters.
fn shown(text: &str) -> String {
    let output = styled([text]);
    let mut parts = output.split("\x1b[0");
    let first = parts.next().unwrap().to_owned();
    parts.fold(first, |all, part| all + "<" + &part.trim_start_matches(';').replacen('m', ">", 1))
}

#[test]
fn markup_becomes_styles() {
    let cases = [
        ("# One\n### Three `x`", "<1;4;35>One<>\n<1;35>Three <1;35;36>x<>"),
        ("a **b** *c* _d_ ***e*** ~~f~~ __G__.", "a <1>b<> <3>c<> <3>d<> <1;3>e<> <9>f<> <1>G<>."),
        ("中**文**字", "中<1>文<>字"),
        ("`a*b*` ``c`d``", "<36>a*b*<> <36>c`d<>"),
        ("- a\n  * **b**\n1. c", "• a\n  • <1>b<>\n1. c"),
        ("> a\n>\n> > - b", "<2>│ <>a\n<2>│ <>\n<2>│ │ <>• b"),
        ("[a](http://b/_c_(d)) e", "<4>a<> <2>(http://b/_c_(d))<> e"),
        (r"\*a\* \(x\)", r"*a* \(x\)"),
        (
            "| **a** | b |\n|-------|---|",
            "<2>|<> <1>a<>     <2>|<> b <2>|<>\n<2>|<>-------<2>|<>---<2>|<>",
        ),
        (
            "a *long span that goes on past the lookahead* b",
            "a *<3>long span that goes on past the lookahead<>* b",
        ),
    ];
    for (text, expected) in cases {
        assert_eq!(shown(text), expected);
    }
    for rule in ["---", "* * *", "_____"] {
        assert_eq!(visible(&styled([rule])), "─".repeat(40));
    }
}

#[test]
fn what_only_looks_like_markup_stays_as_it_is() {
    for text in [
        "snake_case_name, _private and __init__",
        "2 * 3 * 4, 2*3*4, x**2 + y**2 and (a+b)**2",
        "f(*args, **kwargs)",
        "*.rs and src/**/*.py",
        "a[0](x), [1] and [ ] b",
        "#1, #include, -5, +3, >= 2, ~5 and ~/x",
        "don`t type ` alone",
        r"$x_{i} + \frac{a}{b}_{j}$ in C:\dir",
        "    # indented *code*",
        "-\n--\n**\n#\n",
    ] {
        assert_eq!(styled([text]), text);
    }
}

#[test]
fn fenced_code_can_be_copied() {
    let code = "# **a** `b`\n\n\tif x:\n    - y\n``\n```z\n";
    let indented: String = code.lines().map(|line| format!("   {line}\n")).collect();
    let quoted: String = code.lines().map(|line| format!("> {line}\n")).collect();
    for (text, before) in [
        (format!("```\n{code}```\nend"), ""),
        (format!("~~~python\n{code}~~~~ \nend"), "python\n"),
        (format!("1. Run:\n   ```\n{indented}   ```\nend"), "1. Run:\n"),
        (format!("> ```\n{quoted}end"), "│ \n"),
    ] {
        let output = styled([&*text]);
        assert_eq!(visible(&output), format!("{before}{code}end"));
        assert!(output.ends_with("\x1b[0m\nend"), "{output:?}");
    }
}

#[test]
fn an_unclosed_marker_is_given_back_and_its_style_ends_with_the_line() {
    assert_eq!(shown("a **b\nc `d\ne *f\ng"), "a <1>b<2>**<>\nc <36>d<2>`<>\ne *f\ng");
    let (mut styler, mut out) = (Styler::new(), String::new());
    styler.push("```\ncut", &mut out);
    styler.finish(&mut out);
    styler.push("next", &mut out);
    assert_eq!(out, "\x1b[0;36mcut\x1b[0mnext");
}

#[test]
fn text_is_shown_before_its_line_ends() {
    for (text, expected) in [
        ("Hel", "Hel"),
        ("## Ti", "Ti"),
        ("- it", "• it"),
        ("12", "12"),
        ("a **bo", "a bo"),
        ("a **bold*", "a bold"),
        ("a `co", "a co"),
        ("a_b", "a_b"),
        ("| a | b", "| a | b"),
        ("```\n  le", "  le"),
    ] {
        let mut out = String::new();
        Styler::new().push(text, &mut out);
        assert_eq!(visible(&out), expected);
    }
}

#[test]
fn long_runs_of_markers_are_not_held() {
    for marker in ["*", "_", "`", "~", "#", " ", "[", "> ", "- ", "\\", "*a ", "[a]("] {
        let mut styler = Styler::new();
        for _ in 0..1000 {
            styler.push(marker, &mut String::new());
            assert!(styler.held.len() <= MOST_HELD, "{marker:?}");
        }
    }
}

/// The characters of a document that are not blank, each with the parameters that its markup should set.
fn cells_by_pulldown_cmark(document: &str) -> Vec<(char, Vec<u8>)> {
    let (mut cells, mut open) = (Vec::new(), Vec::<Vec<u8>>::new());
    let (mut address, mut numbers) = (String::new(), Vec::new());
    for event in Parser::new_ext(document, Options::ENABLE_STRIKETHROUGH) {
        let mut add = |text: &str, mut style: Vec<u8>| {
            style.sort();
            style.dedup();
            cells.extend(text.chars().filter(|c| !c.is_whitespace()).map(|c| (c, style.clone())));
        };
        match event {
            Event::Text(text) => add(&text, open.concat()),
            Event::Code(text) => add(&text, [open.concat(), vec![36]].concat()),
            Event::Rule => add(&"─".repeat(40), vec![2]),
            Event::Start(tag) => {
                match &tag {
                    Tag::List(first) => numbers.push(*first),
                    Tag::Item => match numbers.last_mut().unwrap() {
                        Some(next) => {
                            add(&format!("{}.", std::mem::replace(next, *next + 1)), vec![])
                        }
                        None => add("•", vec![]),
                    },
                    Tag::BlockQuote(_) => add("│", vec![2]),
                    Tag::Link { dest_url, .. } => address = format!("({dest_url})"),
                    _ => {}
                }
                open.push(match tag {
                    Tag::Strong => vec![1],
                    Tag::Emphasis => vec![3],
                    Tag::Link { .. } => vec![4],
                    Tag::Strikethrough => vec![9],
                    Tag::Heading { .. } => vec![1, 35],
                    Tag::CodeBlock(_) => vec![36],
                    _ => vec![],
                });
            }
            Event::End(tag) => {
                open.pop();
                match tag {
                    TagEnd::Link => add(&address, vec![2]),
                    TagEnd::List(_) => _ = numbers.pop(),
                    _ => {}
                }
            }
            _ => {}
        }
    }
    cells
}

/// Documents as models write them.
fn ordinary_document() -> impl Strategy<Value = String> {
    let phrase = prop::sample::select(vec![
        "word",
        "Two words,",
        "größer",
        "snake_case_name",
        "2 * 3",
        "a[0]",
        "[1]",
        "(aside)",
        "x < y",
        "**bold**",
        "**Term:**",
        "**a phrase in bold that is longer than the lookahead**",
        "*it*",
        "*two words*,",
        "_under_",
        "***both***",
        "**a *b* c**",
        "*a **b** c*",
        "**a *b***",
        "(**x**)",
        "\"*said*\"",
        "~~old~~",
        "`code`",
        "`a_b * c_d`",
        "**`name`**",
        "``a`b``",
        "[link](https://example.com/a_b_c)",
        "[**a** b](c)",
        r"\*star\*",
    ]);
    let line = prop::collection::vec(phrase, 1..6).prop_map(|phrases| phrases.join(" "));
    let block = prop::sample::select(vec![
        "@",
        "@\n@",
        "## @",
        "#### @",
        "- @\n- @",
        "* @\n  - @\n    + @",
        "1. @\n2. @\n   - @",
        "> @",
        "---",
        "```\n@\n\n  @\n```",
        "- @\n  ```\n  @\n  ```",
    ]);
    let block = (block, line).prop_map(|(block, line)| block.replace('@', &line));
    // A paragraph between blocks keeps two lists from becoming one.
    prop::collection::vec(block, 1..5).prop_map(|blocks| blocks.join("\n\nAnd\n\n"))
}

/// Pieces of text that is mostly markers, with control characters among them.
fn odd_pieces() -> impl Strategy<Value = Vec<String>> {
    prop::collection::vec(
        "([*_`~#>|\\[\\]()\\\\+ \t\n-]|```|\\]\\(|[aZ1é中]{1,9}|[\x1b\r\x07\u{9b}]){0,5}",
        0..30,
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn ordinary_documents_are_read_as_pulldown_cmark_reads_them(document in ordinary_document()) {
        let mut ours = cells(&styled([&*document]));
        ours.retain(|(character, _)| !character.is_whitespace());
        prop_assert_eq!(ours, cells_by_pulldown_cmark(&document));
    }

    #[test]
    fn the_output_does_not_depend_on_the_cuts(pieces in odd_pieces()) {
        prop_assert_eq!(styled(pieces.iter().map(String::as_str)), styled([&*pieces.concat()]));
    }

    #[test]
    fn only_markers_are_hidden_and_no_control_character_is_shown(pieces in odd_pieces()) {
        let text = pieces.concat();
        let cells = cells(&styled([&*text]));
        let words = |text: &str| text.replace(|c: char| !c.is_alphanumeric(), "");
        prop_assert_eq!(words(&String::from_iter(cells.iter().map(|cell| cell.0))), words(&text));
        for (character, style) in cells {
            let is_plain_line_feed = character == '\n' && style.is_empty();
            prop_assert!(!character.is_control() || character == '\t' || is_plain_line_feed);
        }
    }
}
