//! The table of a scorecard, in Markdown, so that it can be pasted into a report.

use waste_model::{Backend, Measured, Scorecard};

use super::baseline::Speeds;

/// A row's name, its goal, and a cell for each slice.
type Row = Vec<String>;

pub fn render(backend: Backend, cards: &[(String, Scorecard)], prefill: Option<Speeds>) -> String {
    let row = |name: &str, goal: &str, cell: &dyn Fn(&Scorecard) -> String| -> Row {
        let cells = cards.iter().map(|(_, card)| cell(card));
        [name, goal].map(str::to_owned).into_iter().chain(cells).collect()
    };
    let of_bytes =
        |measured: Measured| share(measured, format!("{:.1} GB/s", measured.limit / 1e9));
    let memory_goal = match backend.name() {
        "amx" | "avx512" => "80%",
        "avxvnni" | "avx2" => "60%",
        _ => "none",
    };
    let names = ["Work", "Goal"].into_iter().chain(cards.iter().map(|(name, _)| name.as_str()));
    let rows = [
        names.map(|name| name.replace('|', "\\|")).collect(),
        row("Experts in a layer", "", &|card| card.slice.model().moe().experts.to_string()),
        row("Cached decode, of memory", memory_goal, &|card| of_bytes(card.cached)),
        row("Streamed decode, of the drive", "90%", &|card| {
            of_bytes(card.streamed) + if is_held_by_cores(card) { " *" } else { "" }
        }),
        row("The same, on a slow drive", "90%", &|card| of_bytes(card.throttled)),
        row("Wrong guesses in those reads", "", &|card| {
            format!(
                "{:.0}%; on a slow drive {:.0}%",
                100.0 * card.streamed.wasted,
                100.0 * card.throttled.wasted
            )
        }),
        row("Prefill's products, of vector int8", "65%", &|card| {
            share(card.prefill, format!("{:.0} GOP/s", 2.0 * card.prefill.limit / 1e9))
        }),
        row("A token's time that threads cannot share", "under 2%", &|card| {
            format!("{:.1}%", 100.0 * card.one_thread)
        }),
        row("Start to the first token", "1.2 × reads + 0.3 s", &|card| {
            let goal = 1.2 * card.start_reads.as_secs_f64() + 0.3;
            format!("{:.2} s, for a goal of {goal:.2} s", card.start.as_secs_f64())
        }),
    ];
    let (line, threads) = (waste_model::build_line(backend), cards[0].1.threads);
    let mut text = format!("{line}, threads: {threads}\n\n{}", markdown(&rows));
    if cards.iter().any(|(_, card)| is_held_by_cores(card)) {
        text += "\n\\* A cached token takes longer than a streamed token's reads, so the drive is not the limit.\n";
    }
    if let Some(speeds @ Speeds { ours, theirs }) = prefill {
        let (ratio, goal) = (speeds.ratio(), if backend.name() == "amx" { 2.0 } else { 1.3 });
        text += &format!(
            "\nK3 prefill: {ours:.1} tok/s in T3 against the baseline's {theirs:.1} in VQ3R, so \
             {ratio:.2} times as fast. The goal against release e3e01e2 is {goal}.\n"
        );
    }
    text
}

fn share(measured: Measured, limit: String) -> String {
    format!("{:.0}% of {limit}, {:.1} tok/s", 100.0 * measured.share(), measured.speed)
}

/// Whether a streamed token's reads would take the drive less time than a cached token takes.
fn is_held_by_cores(card: &Scorecard) -> bool {
    card.streamed.share() / card.streamed.speed < card.cached.speed.recip()
}

fn markdown(rows: &[Row]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths = Vec::from_iter((0..rows[0].len()).filter_map(width));
    let line = |row: &Row| {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("| {cell:width$} "));
        cells.collect::<String>() + "|\n"
    };
    let rule = widths.iter().map(|&width| "-".repeat(width)).collect();
    [&rows[0], &rule].into_iter().chain(&rows[1..]).map(line).collect()
}
