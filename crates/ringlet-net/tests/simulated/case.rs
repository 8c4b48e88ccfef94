//! A collective on every host, with its arrays and its right answer. ringlet-cpu's tests of groups
//! that span hosts use this file too.
#![allow(unsafe_code)]

use std::cell::Cell;

use fastrand::Rng;
use ringlet_call::{
    Buffer, Call, CallArgs, DType, Device, Factor, Geometry, Lazy, OpSpec, OpType, Operand, Owner,
    RankInfo, ReduceOp, Reducer,
};
use ringlet_kernels::{Source, narrow, to_f64};
use ringlet_net::Tuning;

pub const KINDS: [OpType; 9] = {
    use OpType::*;
    [Barrier, AllReduce, Reduce, Broadcast, AllGather, Gather, ReduceScatter, Scatter, AllToAll]
};

/// Small messages cross every threshold.
pub const TINY: Tuning = Tuning { radix: 4, eager: 96, segment: 32, in_flight: 3 };

/// What fills outputs beforehand, and the gaps in strided arrays for ever.
const FILLER: u8 = 0xA5;

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub op_type: OpType,
    pub hosts: usize,
    /// The elements in a part: in the whole message, for an operation that has no parts.
    pub count: usize,
    pub dtype: DType,
    pub op: ReduceOp,
    pub root: usize,
    /// Whether parts have any length from none to `count`.
    pub uneven: bool,
    /// Whether a host's own part is one array on both sides.
    pub in_place: bool,
    /// Whether some arrays have gaps between their elements.
    pub strided: bool,
    /// Whether floats are such that no order of reducing them rounds.
    pub exact: bool,
    pub seed: u64,
    pub tuning: Tuning,
}

pub struct Array {
    memory: Vec<Cell<u8>>,
    dtype: DType,
    stride: usize,
}

impl Array {
    fn new(packed: &[u8], dtype: DType, spacing: usize) -> Self {
        let stride = spacing * dtype.size();
        let gap = || std::iter::repeat_n(FILLER, stride - dtype.size());
        let memory = packed.chunks(dtype.size()).flat_map(|one| one.iter().copied().chain(gap()));
        Self { memory: memory.map(Cell::new).collect(), dtype, stride }
    }

    fn buffer(&self) -> Buffer {
        let geometry = Geometry {
            address: self.memory.as_ptr().expose_provenance(),
            shape: &[self.memory.len() / self.stride],
            strides: &[self.stride as isize],
            unit: 1,
            lazy: Lazy::default(),
        };
        // SAFETY: the memory is cells, and the `Party` that owns it drops its call first.
        unsafe { Buffer::new(geometry, self.dtype, Device::Cpu, true, Owner::new(())) }
    }

    pub fn packed(&self) -> Vec<u8> {
        let elements = self.memory.chunks(self.stride).flat_map(|slot| {
            let (element, gap) = slot.split_at(self.dtype.size());
            assert!(gap.iter().all(|byte| byte.get() == FILLER), "a gap was written");
            element
        });
        elements.map(Cell::get).collect()
    }
}

/// One host's call and its arrays.
pub struct Party {
    pub call: Call,
    /// Each with the host that it is meant for. One that is also an output is left out.
    inputs: Vec<(usize, Array)>,
    /// Each with the host that it comes from.
    pub outputs: Vec<(usize, Array)>,
}

impl Case {
    pub fn new(op_type: OpType, hosts: usize, count: usize) -> Self {
        Self {
            op_type,
            hosts,
            count,
            dtype: DType::F32,
            op: ReduceOp::Sum,
            root: hosts / 3,
            uneven: false,
            in_place: false,
            strided: false,
            exact: true,
            seed: 0,
            tuning: TINY,
        }
    }

    pub fn random(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let hosts = 1 + rng.usize(..rng.clone().choice([4, 9, 20]).unwrap());
        let dtype = *rng.choice(DType::NAMED).unwrap();
        let ops: Vec<_> = ReduceOp::ALL.into_iter().filter(|op| op.accepts(dtype)).collect();
        let (most, segment) = (rng.choice([3, 30, 300]).unwrap(), 16 * rng.usize(1..6));
        let (radix, eager, in_flight) = (rng.usize(2..6), rng.usize(0..400), rng.usize(1..5));
        Self {
            dtype,
            op: rng.choice(ops).unwrap(),
            root: rng.usize(..hosts),
            uneven: rng.bool(),
            in_place: rng.bool(),
            strided: rng.bool(),
            seed,
            tuning: Tuning { radix, eager, segment, in_flight },
            ..Self::new(rng.choice(KINDS).unwrap(), hosts, rng.usize(..most))
        }
    }

    fn rng(&self, purpose: (u8, usize, usize)) -> Rng {
        Rng::with_seed(ringlet_call::stable_hash((self.seed, purpose)))
    }

    /// The bytes in the part that goes from one host to another.
    fn len(&self, from: usize, to: usize) -> usize {
        let part = match self.op_type {
            _ if !self.uneven => return self.count * self.dtype.size(),
            OpType::AllGather => (0, from, 0),
            OpType::ReduceScatter => (0, 0, to),
            op_type if op_type.is_pairwise() => (0, from, to),
            _ => (0, 0, 0),
        };
        let mut rng = self.rng(part);
        rng.usize(..=self.count) * rng.usize(..4).min(1) * self.dtype.size()
    }

    fn has_input_for_each(&self) -> bool {
        matches!(self.op_type, OpType::ReduceScatter | OpType::Scatter | OpType::AllToAll)
    }

    fn has_output_for_each(&self) -> bool {
        matches!(self.op_type, OpType::AllGather | OpType::Gather | OpType::AllToAll)
    }

    /// The elements that one host contributes to another's output.
    fn part(&self, from: usize, to: usize) -> Vec<u8> {
        let mut rng = self.rng((1, from, if self.has_input_for_each() { to } else { 0 }));
        let mut bytes = vec![0; self.len(from, to)];
        let real = self.dtype.component().unwrap_or(self.dtype);
        let mut float = || match self.op {
            _ if !self.exact => rng.f32() * 4.0 - 1.0,
            ReduceOp::Product => rng.choice([-1.0, 1.0]).unwrap(),
            _ => rng.choice([-2.0, -0.5, 1.0, 2.0, 4.0]).unwrap(),
        };
        for element in bytes.chunks_mut(real.size()).filter(|_| real.is_float()) {
            match real {
                DType::F64 => element.copy_from_slice(&f64::from(float()).to_ne_bytes()),
                _ => narrow(real, &float().to_ne_bytes(), element),
            }
        }
        if !real.is_float() {
            bytes.fill_with(|| rng.u8(..=if real == DType::Bool { 1 } else { 255 }));
        }
        bytes
    }

    fn factor(host: usize) -> f64 {
        [0.5, 1.0, -2.0][host % 3]
    }

    /// What one process computes for the output of host `to` that comes from `from`.
    fn expected(&self, from: usize, to: usize) -> Vec<u8> {
        if !self.op_type.reduces() {
            return self.part(from, to);
        }
        let parts: Vec<_> = (0..self.hosts).map(|from| self.part(from, to)).collect();
        let sources: Vec<_> = parts.iter().map(|part| Source::Bytes(part)).collect();
        let factors: Vec<_> = (0..self.hosts).map(Self::factor).collect();
        let mut result = parts[0].clone();
        Reducer::new(self.dtype, self.op).unwrap().reduce(&mut result, &sources, &factors);
        result
    }

    pub fn party(&self, me: usize) -> Party {
        let (op_type, is_root) = (self.op_type, me == self.root);
        let ends = |present: bool, for_each: bool, otherwise: usize| match (present, for_each) {
            (false, _) => 0..0,
            (true, true) => 0..self.hosts,
            (true, false) => otherwise..otherwise + 1,
        };
        let from_root = matches!(op_type, OpType::Broadcast | OpType::Scatter);
        let to_root = matches!(op_type, OpType::Reduce | OpType::Gather);
        let writes = if to_root { is_root } else { op_type != OpType::Broadcast || !is_root };
        let has_data = op_type != OpType::Barrier;
        let [taker, giver] = [to_root, from_root].map(|root| if root { self.root } else { me });
        let takers = ends(has_data && (is_root || !from_root), self.has_input_for_each(), taker);
        let givers = ends(has_data && writes, self.has_output_for_each(), giver);
        let shares = self.in_place && takers.contains(&me) && givers.contains(&me);

        let mut rng = self.rng((2, me, 0));
        let mut array = |bytes: Vec<u8>| {
            Array::new(&bytes, self.dtype, if self.strided { rng.usize(1..4) } else { 1 })
        };
        let apart = takers.clone().filter(|&to| !shares || to != me);
        let inputs: Vec<_> = apart.map(|to| (to, array(self.part(me, to)))).collect();
        let initial = |from| match shares && from == me {
            true => self.part(me, me),
            false => vec![FILLER; self.len(from, me)],
        };
        let outputs: Vec<_> = givers.map(|from| (from, array(initial(from)))).collect();

        let mut read: Vec<_> = inputs.iter().map(|(_, array)| array.buffer()).collect();
        if let Some((_, own)) = outputs.iter().find(|(from, _)| shares && *from == me) {
            read.insert(me - takers.start, own.buffer());
        }
        let written = outputs.iter().map(|(_, array)| array.buffer()).collect();
        Party { call: self.call(me, read, written), inputs, outputs }
    }

    fn call(&self, rank: usize, read: Vec<Buffer>, written: Vec<Buffer>) -> Call {
        let operand = |mut buffers: Vec<Buffer>, for_each| match for_each {
            true => Operand::List(buffers),
            false => buffers.pop().map_or(Operand::Absent, Operand::Whole),
        };
        let request = CallArgs {
            input: operand(read, self.has_input_for_each()),
            output: operand(written, self.has_output_for_each()),
            op: Some(self.op),
            factor: Some(Factor::Scalar(Self::factor(rank))),
            peer: Some(self.root as i64),
            tag: 0,
        };
        let [output, input, peer] = ["output", "input", "root"].map(Into::into);
        let spec = OpSpec { op_type: self.op_type, output, input, peer };
        request.check(&spec, RankInfo { rank, size: self.hosts }).unwrap()
    }

    /// Asserts of a host that its outputs are right and its inputs untouched.
    pub fn checker(&self) -> impl Fn(usize, &Party) {
        let shared = (self.op_type == OpType::AllReduce).then(|| self.expected(0, 0));
        move |me, party| {
            for (to, input) in &party.inputs {
                assert_eq!(input.packed(), self.part(me, *to), "host {me}'s input: {self:?}");
            }
            for (from, output) in &party.outputs {
                let expected = shared.clone().unwrap_or_else(|| self.expected(*from, me));
                assert!(self.same(&output.packed(), &expected), "host {me}: {self:?}");
            }
        }
    }

    /// The sign of a zero in a complex product depends on the order of the factors.
    fn same(&self, got: &[u8], expected: &[u8]) -> bool {
        let Some(real) = self.dtype.component() else { return got == expected };
        let values = |bytes: &[u8]| -> Vec<_> {
            bytes.chunks(real.size()).map(|one| to_f64(real, one)).collect()
        };
        values(got) == values(expected)
    }
}
