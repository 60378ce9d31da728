//! Running a model for all its logits and routes.

use waste_model::{Logits, Model, Observer, Route, Segment, Session};

/// Everything that a pass reports.
#[derive(Debug, Default, PartialEq)]
pub struct Record {
    pub logits: Vec<f32>,
    /// Position, layer and the experts in ascending order.
    pub routes: Vec<Vec<usize>>,
}

impl Observer for Record {
    fn logits(&mut self, _segment: usize, _position: usize, logits: &[f32]) {
        self.logits.extend(logits);
    }

    fn route(&mut self, route: &Route) {
        let mut line = vec![route.position, route.layer];
        line.extend(route.experts.iter().map(|&expert| expert as usize));
        line[2..].sort_unstable();
        self.routes.push(line);
    }
}

pub fn record(model: &Model, session: &mut Session, ids: &[u32]) -> Record {
    let mut record = Record::default();
    model.forward(&mut [Segment::new(session, ids).logits(Logits::All)], &mut record).unwrap();
    record.routes.sort_unstable();
    record
}

/// The largest difference between two sets of logits.
pub fn distance(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
}
