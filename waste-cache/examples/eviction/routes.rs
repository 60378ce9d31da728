//! Reading recorded routes.

use std::error::Error;

/// The experts that one token chose in one layer.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub layer: usize,
    pub experts: Vec<u32>,
}

/// The routes of one token, in the order of its layers.
pub type Token = Vec<Route>;

/// Reads what `WASTE_DUMP_ROUTE` wrote, or JSON lines of the form `{"layers": [[3, 17], ...]}`.
/// Passes over several positions are prompts, and are left out.
pub fn parse(text: &str) -> Result<Vec<Token>, String> {
    let (mut passes, mut last_position) = (Vec::<Token>::new(), 0);
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim)) {
        let at_line = |error| format!("line {number}: {error}");
        if line.starts_with('{') {
            passes.push(json_token(line).map_err(at_line)?);
        } else if !line.is_empty() {
            let (position, route) = logged_route(line).map_err(at_line)?;
            // A pass goes layer by layer, and within a layer position by position.
            let follows = |last: &Route| (last.layer, last_position) < (route.layer, position);
            match passes.last_mut().filter(|pass| pass.last().is_some_and(follows)) {
                Some(pass) => pass.push(route),
                None => passes.push(vec![route]),
            }
            last_position = position;
        }
    }
    passes.retain(|pass| !pass.is_empty() && pass.is_sorted_by(|a, b| a.layer < b.layer));
    if passes.is_empty() { Err("it has no decoded token".into()) } else { Ok(passes) }
}

fn json_token(line: &str) -> Result<Token, Box<dyn Error>> {
    let object: serde_json::Value = serde_json::from_str(line)?;
    let layers = object.get("layers").ok_or("it has no \"layers\"")?;
    let layers: Vec<Vec<u16>> = serde_json::from_value(layers.clone())?;
    layers.iter().enumerate().map(|(layer, experts)| route(layer, experts)).collect()
}

fn logged_route(line: &str) -> Result<(u64, Route), Box<dyn Error>> {
    let fields: Vec<_> = line.split_whitespace().collect();
    if fields.len() < 5 || fields.len() % 3 != 2 {
        return Err("expected a position, a layer, k experts, k weights and k guesses".into());
    }
    let experts = fields[2..][..fields.len() / 3].iter().map(|field| field.parse());
    let experts: Vec<u16> = experts.collect::<Result<_, _>>()?;
    Ok((fields[0].parse()?, route(fields[1].parse::<u16>()?.into(), &experts)?))
}

fn route(layer: usize, experts: &[u16]) -> Result<Route, Box<dyn Error>> {
    let mut sorted = experts.to_vec();
    sorted.sort_unstable();
    if sorted.is_empty() || !sorted.is_sorted_by(|a, b| a < b) {
        return Err(format!("layer {layer} names no expert, or one twice").into());
    }
    Ok(Route { layer, experts: experts.iter().map(|&expert| expert.into()).collect() })
}
