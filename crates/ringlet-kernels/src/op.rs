//! Reduce ops, and the types that each makes sense for.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::DType;

/// How the ranks' elements combine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ReduceOp {
    /// Integers wrap; on bool, or.
    Sum,
    /// The sum over the number of ranks. Integers wrap, then truncate towards zero.
    Avg,
    /// Integers wrap; on bool, and.
    Product,
    /// Keeps NaN.
    Min,
    /// Keeps NaN.
    Max,
    /// Bitwise and.
    BAnd,
    /// Bitwise or.
    BOr,
    /// Bitwise exclusive or.
    BXor,
    /// The sum of each rank's elements times that rank's factor.
    PremulSum,
}

impl ReduceOp {
    /// Every op.
    pub const ALL: [Self; 9] = {
        use ReduceOp::*;
        [Sum, Avg, Product, Min, Max, BAnd, BOr, BXor, PremulSum]
    };

    /// torch's name for the op.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Sum => "SUM",
            Self::Avg => "AVG",
            Self::Product => "PRODUCT",
            Self::Min => "MIN",
            Self::Max => "MAX",
            Self::BAnd => "BAND",
            Self::BOr => "BOR",
            Self::BXor => "BXOR",
            Self::PremulSum => "PREMUL_SUM",
        }
    }

    /// Whether the op makes sense for `dtype`.
    pub const fn accepts(self, dtype: DType) -> bool {
        let boolean = matches!(dtype, DType::Bool);
        let fractional = dtype.is_float() || dtype.component().is_some();
        match self {
            Self::Sum | Self::Product => boolean || dtype.is_integer() || fractional,
            Self::Avg => dtype.is_integer() || fractional,
            Self::Min | Self::Max => boolean || dtype.is_integer() || dtype.is_float(),
            Self::BAnd | Self::BOr | Self::BXor => boolean || dtype.is_integer(),
            Self::PremulSum => fractional,
        }
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
