//! Running layer by layer, with no sessions and only an array between the layers.

use waste_model::probe::{Input, Probe, Routed, stream_floats};
use waste_model::{KvBits, Model, Observer, Route, Segment};

use super::{Case, fast, others};

/// The experts and their weights in each layer, token by token.
struct Routes(Vec<(Vec<u32>, Vec<f32>)>);

impl Observer for Routes {
    fn route(&mut self, route: &Route) {
        let (experts, weights) = &mut self.0[route.layer];
        experts.extend(route.experts);
        weights.extend(route.weights);
    }
}

impl Case {
    pub(super) fn calibration_sees_what_a_pass_does(&self) {
        let texts = [others(7), others(1), self.ids[..27].to_vec()];
        let model = Model::open(&self.dir, &fast().kv_bits(KvBits::F32)).unwrap();
        let mut sessions = texts.each_ref().map(|_| model.session().unwrap());
        let segments = sessions.iter_mut().zip(&texts).map(|(own, ids)| Segment::new(own, ids));
        let mut expected = Routes(vec![Default::default(); self.layers()]);
        model.forward(&mut segments.collect::<Vec<_>>(), &mut expected).unwrap();

        let (windows, ids) = (&texts.each_ref().map(Vec::len), &texts.concat());
        let mut stream = Vec::new();
        for (layer, expected) in expected.0.into_iter().enumerate() {
            let mut probe =
                Probe::open(model.manifest(), self.dir.path(), layer, Some(&[]), 1).unwrap();
            if layer == 0 {
                stream = probe.embed(ids).unwrap();
            }
            assert_eq!(stream.len(), ids.len() * stream_floats(model.manifest().model(), layer));
            let (input, mut routed) = (Input { windows, ids, stream: &stream }, Routed::default());
            probe.preview(input, &mut routed).unwrap();
            assert!((routed.experts, routed.weights) == expected, "layer {layer}");
            stream = probe.advance(input, |_, _| {}).unwrap();
        }
    }
}
