//! The name, shape and purpose of one trunk tensor.

/// What a tensor is for, which decides how it may be stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// The token embedding table.
    Embedding,
    /// The output head, where it is not tied to the embedding table.
    Head,
    /// A projection.
    Matrix,
    /// The matrix that scores experts.
    Router,
    /// A matrix of the vision tower or its projector.
    Vision,
    /// The weight of an RMS norm.
    Norm,
    /// The vector that scores residual blocks.
    Mixer,
    /// The taps of a short convolution.
    Convolution,
    /// The logarithm of each recurrent head's decay rate. A stored one may be longer than its shape
    /// says; the first values count.
    DecayLog,
    /// The bias of a recurrent layer's decay.
    DecayBias,
    /// A bias of a router's logits or scores.
    RouterBias,
    /// The bias of a projection, or the sinks of attention.
    Bias,
    /// The vector whose product with a token gates the shared expert.
    Gate,
    /// A table of biases with a row for each routed expert.
    ExpertBias,
    /// A small projection whose result weighs or chooses other values, such as streams or positions.
    /// It keeps more bits than other projections.
    Steering,
    /// A few factors.
    Scale,
    /// A table with each token's routed experts. They are whole numbers, which F32 holds exactly.
    ExpertIds,
}

impl Role {
    /// Whether any [`Storage`](crate::Storage) may hold it. The other roles are always F32.
    pub fn is_matrix(self) -> bool {
        matches!(
            self,
            Self::Embedding
                | Self::Head
                | Self::Matrix
                | Self::Router
                | Self::Vision
                | Self::ExpertBias
                | Self::Steering
        )
    }
}

/// A tensor that a model calls for.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tensor {
    /// Its full name in a container, prefix included.
    pub name: String,
    /// Its dimensions, outermost first. A matrix is `[outputs, inputs]`.
    pub shape: Vec<usize>,
    /// What it is for.
    pub role: Role,
}

impl Tensor {
    /// The number of values.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The product of all dimensions but the last.
    pub fn rows(&self) -> usize {
        self.shape.iter().rev().skip(1).product()
    }

    /// The last dimension.
    pub fn cols(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }
}

/// A name prefix under which tensors are described.
pub(crate) struct Scope(pub String);

impl Scope {
    /// The scope of the submodule `name`.
    pub fn child(&self, name: impl std::fmt::Display) -> Self {
        Self(format!("{}{name}.", self.0))
    }

    /// A tensor whose name has no `.weight` at its end, such as a bias.
    pub fn bare(&self, name: &str, shape: &[usize], role: Role) -> Tensor {
        Tensor { name: format!("{}{name}", self.0), shape: shape.to_vec(), role }
    }

    /// The tensor `{name}.weight`.
    pub fn weight(&self, name: &str, shape: &[usize], role: Role) -> Tensor {
        self.bare(&format!("{name}.weight"), shape, role)
    }

    /// The weight of a projection with `rows` outputs and `cols` inputs.
    pub fn matrix(&self, name: &str, rows: usize, cols: usize) -> Tensor {
        self.weight(name, &[rows, cols], Role::Matrix)
    }

    /// The weight of an RMS norm.
    pub fn norm(&self, name: &str, width: usize) -> Tensor {
        self.weight(name, &[width], Role::Norm)
    }
}
