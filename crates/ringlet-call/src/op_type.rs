//! The table of operations. [`OpType`], the checks of a call and the array API all come from it.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Passes the table of operations to the macro `$then`.
///
/// A row has the operation, its name and its arrays, the output first; one that names a single
/// array works in place. `at root` and `by op` are further arguments, which ranks must pass alike.
/// `into out` is an output that may be passed so as to leave that single array alone, and
/// `or Other if flag` a keyword that selects another operation with the same arguments.
/// In brackets are the parts that a rank reads and writes, and after `else` those of a rank that
/// is not the root. Last comes who must agree on the sizes of the parts.
#[macro_export]
macro_rules! operations {
    ($then:ident) => {
        $then! {
            /// Replace `array`, or else fill `out`, on every rank with the reduction of all ranks'.
            AllReduce all_reduce(array) by op into out [One -> One]: All;
            /// As `all_reduce`, on `root` alone. The others' arrays are only read.
            Reduce reduce(array) at root by op into out [One -> One] else [One -> None]: All;
            /// Replace `array`, or else fill `out`, with the reduction of the ranks' up to this one.
            /// `exclusive` leaves this one out, and gives rank 0 the op's identity.
            Scan scan(array) by op into out or ExclusiveScan if exclusive [One -> One]: All;
            /// Copy `array` from `root` to every rank.
            Broadcast broadcast(array) at root [One -> None] else [None -> One]: All;
            /// Fill `out` on every rank with each rank's `part`, in rank order.
            AllGather all_gather(out, part) [One -> PerRank]: All;
            /// Fill `out` on `root` with each rank's `part`. The others may pass None for `out`.
            Gather gather(out, part) at root [One -> PerRank] else [One -> None]: Pairs;
            /// Reduce `whole` over the ranks, and leave this rank's share of the result in `part`.
            ReduceScatter reduce_scatter(part, whole) by op [PerRank -> One]: All;
            /// Fill each rank's `part` with its share of `root`'s `whole`. The others may pass None.
            Scatter scatter(part, whole) at root [PerRank -> One] else [None -> One]: Pairs;
            /// Send share `r` of `whole` to rank `r`, and fill share `r` of `out` from rank `r`.
            AllToAll all_to_all(out, whole) [PerRank -> PerRank]: Pairs;

            // Each front end gives these arguments of its own.
            @others
            /// Nobody leaves before all have entered.
            Barrier "barrier" [None -> None];
            /// Every rank gets every input, whose sizes it need not know: the engine allocates.
            AllGatherUnsized "sparse all_reduce" [One -> None];
            /// A message to one peer.
            Send "send" [One -> None];
            /// A message from one peer, or from any.
            Recv "recv" [None -> One];
            /// Finds the message that a receive would get, and leaves it where it is.
            Probe "probe" [None -> None];
            /// A scan over the ranks before this one.
            ExclusiveScan "exclusive scan" by op [One -> One];

            // A part of these is several buffers end to end, and the engine allocates the outputs.
            /// An object to one peer, as one message.
            SendObject "send_object" [One -> None];
            /// An object from one peer, or from any.
            RecvObject "recv_object" [None -> None];
            /// Every rank gets the root's object.
            BroadcastObject "broadcast_object" at root [One -> None] else [None -> None];
            /// Every rank gets every rank's object.
            AllGatherObject "all_gather_object" [One -> None];
            /// The root gets every rank's object.
            GatherObject "gather_object" at root [One -> None];
            /// Every rank gets its own of the root's objects.
            ScatterObject "scatter_object" at root [PerRank -> None] else [None -> None];
        }
    };
}

/// How many parts a rank passes on one side of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arity {
    None,
    One,
    PerRank,
}

/// The ranks that know the size of a part.
enum Sizes {
    All,
    Pairs,
}

macro_rules! op_types {
    ($($(#[$doc:meta])* $variant:ident $name:ident $arrays:tt $(at $root:ident)? $(by $op:ident)?
       $(into $into:ident)? $(or $alternative:ident if $flag:ident)?
       [$in:ident -> $out:ident] $(else [$leaf_in:ident -> $leaf_out:ident])?: $sizes:ident;)*
     @others $($(#[$other_doc:meta])* $other:ident $label:literal
       $(at $other_root:ident)? $(by $other_op:ident)? [$reads:ident -> $writes:ident]
       $(else [$leaf_reads:ident -> $leaf_writes:ident])?;)*
    ) => {
        /// What a call does.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum OpType {
            $($(#[$other_doc])* $other,)*
            $($(#[$doc])* $variant,)*
        }

        impl OpType {
            /// Every operation, in the order of their discriminants.
            pub const ALL: &[Self] = &[$(Self::$other,)* $(Self::$variant,)*];

            /// The name in messages.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($name),)*
                    $(Self::$other => $label,)*
                }
            }

            /// The arity of the input and of the output.
            pub(crate) const fn arity(self, is_root: bool) -> (Arity, Arity) {
                match self {
                    $($(Self::$variant if !is_root => (Arity::$leaf_in, Arity::$leaf_out),)?
                      Self::$variant => (Arity::$in, Arity::$out),)*
                    $($(Self::$other if !is_root => (Arity::$leaf_reads, Arity::$leaf_writes),)?
                      Self::$other => (Arity::$reads, Arity::$writes),)*
                }
            }

            /// Whether the call takes a reduce op.
            pub const fn reduces(self) -> bool {
                match self {
                    $($(Self::$variant => !stringify!($op).is_empty(),)?)*
                    $($(Self::$other => !stringify!($other_op).is_empty(),)?)*
                    _ => false,
                }
            }

            /// Whether the call has a root.
            pub const fn is_rooted(self) -> bool {
                match self {
                    $($(Self::$variant => !stringify!($root).is_empty(),)?)*
                    $($(Self::$other => !stringify!($other_root).is_empty(),)?)*
                    _ => false,
                }
            }

            /// Whether a part's size is known only to its sender and its receiver.
            pub const fn is_pairwise(self) -> bool {
                match self {
                    $(Self::$variant => matches!(Sizes::$sizes, Sizes::Pairs),)*
                    _ => false,
                }
            }
        }
    };
}

operations!(op_types);

impl OpType {
    /// Whether the call is point-to-point, and so outside the group's order of collectives.
    pub const fn is_message(self) -> bool {
        self.is_send() || matches!(self, Self::Recv | Self::RecvObject | Self::Probe)
    }

    /// Whether the call is the sending end of a message.
    pub const fn is_send(self) -> bool {
        matches!(self, Self::Send | Self::SendObject)
    }

    /// Whether the call is a scan of either kind.
    pub const fn is_scan(self) -> bool {
        matches!(self, Self::Scan | Self::ExclusiveScan)
    }

    /// Whether the call's bytes are serialised objects.
    pub const fn moves_objects(self) -> bool {
        use OpType::*;
        matches!(self, SendObject | RecvObject)
            || matches!(self, BroadcastObject | AllGatherObject | GatherObject | ScatterObject)
    }

    /// Whether only the sender of a part knows its size.
    pub const fn is_unsized(self) -> bool {
        self.moves_objects() || matches!(self, Self::AllGatherUnsized)
    }
}

impl fmt::Display for OpType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
