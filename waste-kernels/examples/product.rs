//! Multiplies a 4-bit matrix by a vector, with each method on each of this CPU's back ends.

use waste_kernels::{Backend, Engine, Matrix, Method, Sizes};

fn main() -> std::io::Result<()> {
    // Two rows of 128 weights, which are 1 and -1 in turn. Each row's scale is 1.0 as an `f16`.
    let (codes, scales) = ([0x79; 128], [0x00, 0x3c, 0x00, 0x3c]);
    let matrix = Matrix::grouped([2, 128], 4, 128, &codes, &scales);
    let x: Vec<_> = (0..128).map(|column| (column as f32).sin()).collect();
    for backend in Backend::available() {
        let mut engine = Engine::new(backend, 1, Sizes::for_columns(128), |_| {})?;
        for method in [Method::Exact, Method::Vector, Method::Tile] {
            let mut y = [0.0; 2];
            engine.matmul(method, &x, [(matrix, &mut y)]);
            println!("{} {method:?}: {y:?}", backend.name());
        }
    }
    Ok(())
}
