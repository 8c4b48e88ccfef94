//! The operations of call, and what each takes from a rank. This is the only table of them.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How many parts a rank passes on one side of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arity {
    None,
    One,
    PerRank,
}

macro_rules! op_types {
    ($($(#[$doc:meta])* $variant:ident $name:literal
       root($root_in:ident -> $root_out:ident) others($in:ident -> $out:ident),)*) => {
        /// What a call does.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum OpType {
            $($(#[$doc])* $variant,)*
        }

        impl OpType {
            /// Every operation, in the order of their discriminants.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name in messages.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// The arity of the input and of the output.
            pub(crate) const fn arity(self, is_root: bool) -> (Arity, Arity) {
                match self {
                    $(Self::$variant if is_root => (Arity::$root_in, Arity::$root_out),
                      Self::$variant => (Arity::$in, Arity::$out),)*
                }
            }
        }
    };
}

op_types! {
    /// Nobody leaves before all have entered.
    Barrier "barrier" root(None -> None) others(None -> None),
    /// Every rank gets the reduction of all inputs.
    AllReduce "all_reduce" root(One -> One) others(One -> One),
    /// The root gets the reduction of all inputs.
    Reduce "reduce" root(One -> One) others(One -> None),
    /// Every rank gets the root's input.
    Broadcast "broadcast" root(One -> None) others(None -> One),
    /// Every rank gets every input.
    AllGather "all_gather" root(One -> PerRank) others(One -> PerRank),
    /// The root gets every input.
    Gather "gather" root(One -> PerRank) others(One -> None),
    /// Rank r gets the reduction of every rank's part r.
    ReduceScatter "reduce_scatter" root(PerRank -> One) others(PerRank -> One),
    /// Rank r gets the root's part r.
    Scatter "scatter" root(PerRank -> One) others(None -> One),
    /// Rank r gets every rank's part r.
    AllToAll "all_to_all" root(PerRank -> PerRank) others(PerRank -> PerRank),
    /// Every rank gets every input, whose sizes it need not know: the engine allocates.
    AllGatherUnsized "sparse all_reduce" root(One -> None) others(One -> None),
    /// A message to one peer.
    Send "send" root(One -> None) others(One -> None),
    /// A message from one peer, or from any.
    Recv "recv" root(None -> One) others(None -> One),
}

impl OpType {
    /// Whether the call takes a reduce op.
    pub const fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    /// Whether the call has a root.
    pub const fn is_rooted(self) -> bool {
        matches!(self, Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter)
    }

    /// Whether the call is point-to-point, and so outside the group's order of collectives.
    pub const fn is_message(self) -> bool {
        matches!(self, Self::Send | Self::Recv)
    }

    /// Whether a part's size is known only to its sender and its receiver.
    pub const fn is_pairwise(self) -> bool {
        matches!(self, Self::Gather | Self::Scatter | Self::AllToAll)
    }
}

impl fmt::Display for OpType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
