//! Grammars in llama.cpp's notation.

use waste_sample::{Sampler, Sampling};

use crate::{END, VOCAB, grammars};

#[test]
fn a_grammar_allows_its_texts_and_no_others() {
    let lists = "root ::= list # Recursive.\r\nlist ::= \"[\" ws (item (\",\" ws item)*)? \"]\"\r\n\
        item ::= (\n  list |\n  [0-9]+\n) ws\nws ::= | \" \" ws\n";
    let cases: [(&str, &[&str], &[&str]); _] = [
        (r#"root ::= "yes" | "no""#, &["yes", "no"], &["", "ye", "noo"]),
        (
            r#"root ::= "a"{2} "b"{1,} "c"{0,2} "d"{0}"#,
            &["aab", "aabbbcc"],
            &["ab", "aabccc", "aabd"],
        ),
        (
            r#"root ::= [^a-c\]\n] [x-] . "\x41\u00e9\U0001F980\"/""#,
            &["é-\nAé🦀\"/"],
            &["bx.Aé🦀\"/"],
        ),
        (
            "\u{feff}root ::= a-b? \"\" a-b\na-b ::= \"ab\" | \"a\"",
            &["a", "aab", "aba"],
            &["b", "aaa"],
        ),
        (lists, &["[]", "[ 12 , [[3],  4]]"], &["[", "[1,]", "[]]", "1"]),
        (r#"root ::= "(" root ")" | "x"?"#, &["", "(())", "(x)"], &["(", "(xx)"]),
    ];
    let grammars = grammars();
    for (grammar, allowed, forbidden) in cases {
        let allows = |text: &&str| {
            let mut constraint = grammars.gbnf(grammar).unwrap();
            text.bytes().map(u32::from).chain([END]).all(|token| constraint.accept(token).is_ok())
        };
        assert!(allowed.iter().all(allows) && !forbidden.iter().any(allows), "{grammar}");
    }
}

#[test]
fn a_fault_is_named() {
    let (grammars, deep) = (grammars(), format!("root ::= {}", "(".repeat(9999)));
    for (grammar, cause) in [
        ("", "no rule `root`"),
        ("root ::= other", "line 1, column 10: there is no rule `other`"),
        ("root ::= \"a\"\n\nb ::= [a", "line 3, column 9: a quote or a bracket"),
        ("root ::= \"\\q\"", "not an escape"),
        ("root ::= \"a\"{2,1}", "line 1, column 17: the range"),
        ("root ::= [z-a]", "line 1, column 14: the range"),
        ("root ::= []", "line 1, column 12: the brackets"),
        ("root ::= \"é\" <think>", "line 1, column 14: tokens"),
        ("root ::= \"a\" )", "expected a rule"),
        (&deep, "nested"),
    ] {
        let refusal = grammars.gbnf(grammar).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn a_grammar_that_forces_bytes_without_end_is_followed_one_token_at_a_time() {
    let grammars = grammars();
    for grammar in
        ["root ::= \"a\"+ x\nx ::= \"a\" | \"a\" x", r#"root ::= (("a"{999}){999}){999}"#]
    {
        let mut constraint = grammars.gbnf(grammar).unwrap();
        let mut sampler = Sampler::new(&Sampling::new(), VOCAB).unwrap();
        for _ in 0..4 {
            assert_eq!(constraint.sample(&mut sampler, &[0.0; VOCAB]).unwrap(), u32::from(b'a'));
        }
    }
}
