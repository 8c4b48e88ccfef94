//! The collectives of `ringlet.Communicator`. A Python frame would be a quarter of a small call.
#![allow(clippy::too_many_arguments, reason = "they are the arguments in Python")]

use std::borrow::Cow;
use std::fmt::Display;

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use ringlet_call::{OpSpec, OpType, ReduceOp};

use crate::call::{Argument, Arguments};
use crate::group::Group;

const fn spec(op_type: OpType, output: &'static str, input: &'static str) -> OpSpec {
    let (output, input, peer) =
        (Cow::Borrowed(output), Cow::Borrowed(input), Cow::Borrowed("root"));
    OpSpec { op_type, output, input, peer }
}

static ALL_REDUCE: OpSpec = spec(OpType::AllReduce, "array", "");
static REDUCE: OpSpec = spec(OpType::Reduce, "array", "");
static BROADCAST: OpSpec = spec(OpType::Broadcast, "array", "");
static ALL_GATHER: OpSpec = spec(OpType::AllGather, "out", "part");
static REDUCE_SCATTER: OpSpec = spec(OpType::ReduceScatter, "part", "whole");
static ALL_TO_ALL: OpSpec = spec(OpType::AllToAll, "out", "whole");
static GATHER: OpSpec = spec(OpType::Gather, "out", "part");
static SCATTER: OpSpec = spec(OpType::Scatter, "part", "whole");
static BARRIER: OpSpec = spec(OpType::Barrier, "", "");

const OPS: [(&str, ReduceOp); 8] = [
    ("sum", ReduceOp::Sum),
    ("avg", ReduceOp::Avg),
    ("product", ReduceOp::Product),
    ("min", ReduceOp::Min),
    ("max", ReduceOp::Max),
    ("band", ReduceOp::BAnd),
    ("bor", ReduceOp::BOr),
    ("bxor", ReduceOp::BXor),
];

#[inline]
fn op_named(name: &str) -> PyResult<Option<ReduceOp>> {
    let known = OPS.iter().find(|(known, _)| *known == name).map(|&(_, op)| Some(op));
    known.ok_or_else(|| no_such_op(format_args!("'{name}'")))
}

#[cold]
fn no_such_op(op: impl Display) -> PyErr {
    let names = OPS.map(|(known, _)| format!("'{known}'")).join(", ");
    PyValueError::new_err(format!("`op` is {op}, but must be one of {names}"))
}

fn op_name<'a>(op: &'a Bound<'_, PyAny>) -> PyResult<&'a str> {
    op.extract().map_err(|_| no_such_op(format_args!("{op:?}")))
}

fn truth(value: &Bound<'_, PyAny>) -> PyResult<bool> {
    value.is_truthy()
}

/// The base of `ringlet.Communicator`. It runs blocking calls on the CPU, and passes the rest to
/// the subclass's `_submit(call, async_op, stream, output, input)`.
#[pyclass(frozen, subclass, module = "ringlet._core")]
pub(crate) struct Collectives(Py<Group>);

type Outcome<'py> = PyResult<Option<Bound<'py, PyAny>>>;

#[inline]
fn perform<'py>(
    this: &Bound<'py, Collectives>,
    spec: &OpSpec,
    arguments: &Arguments<'_, 'py>,
    async_op: bool,
    stream: Argument<'_, 'py>,
) -> Outcome<'py> {
    let py = this.py();
    let Some(call) = this.get().0.get().run_unless(async_op, py, spec, arguments)? else {
        return Ok(None);
    };
    let rest = (call, async_op, stream, arguments.output, arguments.input);
    this.call_method1(intern!(py, "_submit"), rest).map(Some)
}

#[pymethods]
impl Collectives {
    #[new]
    #[pyo3(signature = (engine, /, *_for_subclass))]
    fn new(engine: Py<Group>, _for_subclass: &Bound<'_, PyTuple>) -> Self {
        Self(engine)
    }

    /// Replace `array` on every rank by the reduction of all ranks'.
    #[pyo3(signature = (array, op = "sum", *, async_op = false, stream = None))]
    fn all_reduce<'py>(
        this: &Bound<'py, Self>,
        array: Argument<'_, 'py>,
        #[pyo3(from_py_with = op_name)] op: &str,
        #[pyo3(from_py_with = truth)] async_op: bool,
        stream: Argument<'_, 'py>,
    ) -> Outcome<'py> {
        let arguments = Arguments { output: array, op: op_named(op)?, ..Arguments::default() };
        perform(this, &ALL_REDUCE, &arguments, async_op, stream)
    }

    /// Replace `array` on `root` by the reduction of all ranks'. The others' are only read.
    #[pyo3(signature = (array, root, op = "sum", *, async_op = false, stream = None))]
    fn reduce<'py>(
        this: &Bound<'py, Self>,
        array: Argument<'_, 'py>,
        root: i64,
        #[pyo3(from_py_with = op_name)] op: &str,
        #[pyo3(from_py_with = truth)] async_op: bool,
        stream: Argument<'_, 'py>,
    ) -> Outcome<'py> {
        let arguments = Arguments {
            output: array,
            op: op_named(op)?,
            peer: Some(root),
            ..Arguments::default()
        };
        perform(this, &REDUCE, &arguments, async_op, stream)
    }

    /// Copy `array` from `root` to every rank.
    #[pyo3(signature = (array, root, *, async_op = false, stream = None))]
    fn broadcast<'py>(
        this: &Bound<'py, Self>,
        array: Argument<'_, 'py>,
        root: i64,
        #[pyo3(from_py_with = truth)] async_op: bool,
        stream: Argument<'_, 'py>,
    ) -> Outcome<'py> {
        let arguments = Arguments { output: array, peer: Some(root), ..Arguments::default() };
        perform(this, &BROADCAST, &arguments, async_op, stream)
    }

    /// Fill `out` on every rank with each rank's `part`, in rank order.
    #[pyo3(signature = (out, part, *, async_op = false, stream = None))]
    fn all_gather<'py>(
        this: &Bound<'py, Self>,
        out: Argument<'_, 'py>,
        part: Argument<'_, 'py>,
        #[pyo3(from_py_with = truth)] async_op: bool,
        stream: Argument<'_, 'py>,
    ) -> Outcome<'py> {
        let arguments = Arguments { output: out, input: part, ..Arguments::default() };
        perform(this, &ALL_GATHER, &arguments, async_op, stream)
    }

    /// Reduce `whole` over the ranks, and leave this rank's share of the result in `part`.
    #[pyo3(signature = (part, whole, op = "sum", *, async_op = false, stream = None))]
    fn reduce_scatter<'py>(
        this: &Bound<'py, Self>,
        part: Argument<'_, 'py>,
        whole: Argument<'_, 'py>,
        #[pyo3(from_py_with = op_name)] op: &str,
        #[pyo3(from_py_with = truth)] async_op: bool,
        stream: Argument<'_, 'py>,
    ) -> Outcome<'py> {
        let arguments =
            Arguments { output: part, input: whole, op: op_named(op)?, ..Arguments::default() };
        perform(this, &REDUCE_SCATTER, &arguments, async_op, stream)
    }

    /// Send share `r` of `whole` to rank `r`, and fill share `r` of `out` from rank `r`.
    #[pyo3(signature = (out, whole, *, async_op = false, stream = None))]
    fn all_to_all<'py>(
        this: &Bound<'py, Self>,
        out: Argument<'_, 'py>,
        whole: Argument<'_, 'py>,
        #[pyo3(from_py_with = truth)] async_op: bool,
        stream: Argument<'_, 'py>,
    ) -> Outcome<'py> {
        let arguments = Arguments { output: out, input: whole, ..Arguments::default() };
        perform(this, &ALL_TO_ALL, &arguments, async_op, stream)
    }

    /// Fill `out` on `root` with each rank's `part`. The others may pass None for `out`.
    #[pyo3(signature = (out, part, root, *, async_op = false, stream = None))]
    fn gather<'py>(
        this: &Bound<'py, Self>,
        out: Argument<'_, 'py>,
        part: Argument<'_, 'py>,
        root: i64,
        #[pyo3(from_py_with = truth)] async_op: bool,
        stream: Argument<'_, 'py>,
    ) -> Outcome<'py> {
        let arguments =
            Arguments { output: out, input: part, peer: Some(root), ..Arguments::default() };
        perform(this, &GATHER, &arguments, async_op, stream)
    }

    /// Fill each rank's `part` with its share of `root`'s `whole`. The others may pass None.
    #[pyo3(signature = (part, whole, root, *, async_op = false, stream = None))]
    fn scatter<'py>(
        this: &Bound<'py, Self>,
        part: Argument<'_, 'py>,
        whole: Argument<'_, 'py>,
        root: i64,
        #[pyo3(from_py_with = truth)] async_op: bool,
        stream: Argument<'_, 'py>,
    ) -> Outcome<'py> {
        let arguments =
            Arguments { output: part, input: whole, peer: Some(root), ..Arguments::default() };
        perform(this, &SCATTER, &arguments, async_op, stream)
    }

    /// Wait until every rank has called this.
    #[pyo3(signature = (*, async_op = false))]
    fn barrier<'py>(
        this: &Bound<'py, Self>,
        #[pyo3(from_py_with = truth)] async_op: bool,
    ) -> Outcome<'py> {
        perform(this, &BARRIER, &Arguments::default(), async_op, None)
    }
}
