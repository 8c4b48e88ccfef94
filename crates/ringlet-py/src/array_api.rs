//! The calls of `ringlet.Communicator`, made from the table of operations. A Python frame
//! would be a quarter of a small call.
#![allow(clippy::too_many_arguments, reason = "they are the arguments in Python")]

use std::borrow::Cow;
use std::fmt::Display;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use ringlet_call::{OpSpec, OpType, ReduceOp};
use ringlet_cpu::{Matched, WaitOptions};
use ringlet_work::setting::choice;

use crate::call::{Argument, Arguments};
use crate::communicator::{Communicator, Mode};
use crate::setting::duration;
use crate::work::Work;

const fn spec(op_type: OpType, output: &'static str, input: &'static str) -> OpSpec {
    let (output, input) = (Cow::Borrowed(output), Cow::Borrowed(input));
    let peer = match op_type {
        OpType::Send => "dst",
        OpType::Recv | OpType::Probe => "src",
        _ => "root",
    };
    OpSpec { op_type, output, input, peer: Cow::Borrowed(peer) }
}

/// PREMUL_SUM needs a factor, for which arrays have no argument.
fn ops() -> impl Iterator<Item = ReduceOp> {
    ReduceOp::ALL.into_iter().filter(|&op| op != ReduceOp::PremulSum)
}

#[inline]
fn op_named(name: &str) -> PyResult<ReduceOp> {
    let known = ops().find(|op| op.name().eq_ignore_ascii_case(name));
    // The parser allocates, so the usual spellings are tried first.
    let parsed = || ops().find(|op| choice(name, &[op.name()]).is_ok());
    known.or_else(parsed).ok_or_else(|| no_such_op(format_args!("'{name}'")))
}

#[cold]
fn no_such_op(op: impl Display) -> PyErr {
    let names: Vec<_> = ops().map(|op| format!("'{}'", op.name().to_lowercase())).collect();
    PyValueError::new_err(format!("`op` is {op}, but must be one of {}", names.join(", ")))
}

fn op_name<'a>(op: &'a Bound<'_, PyAny>) -> PyResult<&'a str> {
    op.extract().map_err(|_| match op.hasattr("shape") {
        Ok(true) => PyValueError::new_err("`op` is an array; pass the result's array as `out=`"),
        _ => no_such_op(format_args!("{op:?}")),
    })
}

fn truth(value: &Bound<'_, PyAny>) -> PyResult<bool> {
    value.is_truthy()
}

#[derive(IntoPyObject)]
enum Received {
    From(i64),
    Later(Work),
}

/// What `probe` tells of a message. An object's `dtype` is "object", and its elements are bytes.
#[pyclass(frozen, get_all, module = "ringlet._core")]
pub(crate) struct Envelope {
    source: usize,
    dtype: String,
    count: usize,
    nbytes: usize,
}

impl From<Matched> for Envelope {
    fn from(Matched { source, dtype, bytes }: Matched) -> Self {
        let count = bytes.checked_div(dtype.size()).unwrap_or(0);
        Self { source, dtype: dtype.to_string(), count, nbytes: bytes }
    }
}

#[pymethods]
impl Envelope {
    fn __repr__(&self) -> String {
        let Self { source, dtype, count, nbytes } = self;
        format!("Envelope(source={source}, dtype='{dtype}', count={count}, nbytes={nbytes})")
    }
}

/// The base of `ringlet.Communicator`.
#[pyclass(frozen, subclass, module = "ringlet._core")]
pub(crate) struct ArrayApi(Py<Communicator>);

macro_rules! methods {
    ($($(#[$doc:meta])* $variant:ident $name:ident ($output:ident $(, $input:ident)?)
       $(at $root:ident)? $(by $op:ident)? $(into $out:ident)?
       $(or $alternative:ident if $flag:ident)? [$($arity:tt)*] $(else [$($leaf:tt)*])?: $sizes:ident;)*
     @others $($others:tt)*
    ) => {
        #[pymethods]
        impl ArrayApi {
            #[new]
            #[pyo3(signature = (comm, /, *_for_subclass))]
            fn new(comm: Py<Communicator>, _for_subclass: &Bound<'_, PyTuple>) -> Self {
                Self(comm)
            }

            $($(#[$doc])*
            #[pyo3(signature = (
                $output, $($input,)? $($root,)? $($op = "sum",)? *,
                $($flag = false,)? $($out = None,)? async_op = false, stream = None
            ))]
            fn $name<'py>(
                &self,
                py: Python<'py>,
                $output: Argument<'_, 'py>,
                $($input: Argument<'_, 'py>,)?
                $($root: i64,)?
                $(#[pyo3(from_py_with = op_name)] $op: &str,)?
                $(#[pyo3(from_py_with = truth)] $flag: bool,)?
                $($out: Argument<'_, 'py>,)?
                #[pyo3(from_py_with = truth)] async_op: bool,
                stream: Argument<'_, 'py>,
            ) -> PyResult<Option<Work>> {
                let op_type = OpType::$variant;
                $(let op_type = if $flag { OpType::$alternative } else { op_type };)?
                let names = (stringify!($output), concat!($(stringify!($input))?));
                let arguments = Arguments {
                    output: $output,
                    $(input: $input,)?
                    $(peer: Some($root),)?
                    $(op: Some(op_named($op)?),)?
                    ..Arguments::default()
                };
                $(let (names, arguments) = match $out {
                    Some(_) => {
                        let apart = Arguments { output: $out, input: arguments.output, ..arguments };
                        ((stringify!($out), names.0), apart)
                    }
                    None => (names, arguments),
                };)?
                let spec = spec(op_type, names.0, names.1);
                self.0.get().call(py, &spec, &arguments, Mode { async_op, stream, ..Mode::default() })
            })*

            /// Send `array` to rank `dst`. Messages with one tag arrive in order.
            #[pyo3(signature = (array, dst, tag = 0, *, async_op = false, stream = None))]
            fn send<'py>(
                &self,
                py: Python<'py>,
                array: Argument<'_, 'py>,
                dst: Option<i64>,
                tag: i64,
                #[pyo3(from_py_with = truth)] async_op: bool,
                stream: Argument<'_, 'py>,
            ) -> PyResult<Option<Work>> {
                static SPEC: OpSpec = spec(OpType::Send, "", "array");
                let arguments = Arguments { input: array, peer: dst, tag, ..Arguments::default() };
                self.0.get().call(py, &SPEC, &arguments, Mode { async_op, stream, ..Mode::default() })
            }

            /// Fill `array` from rank `src`, or from any if that is None. Returns the sender.
            #[pyo3(signature = (array, src = None, tag = 0, *, async_op = false, stream = None))]
            fn recv<'py>(
                &self,
                py: Python<'py>,
                array: Argument<'_, 'py>,
                src: Option<i64>,
                tag: i64,
                #[pyo3(from_py_with = truth)] async_op: bool,
                stream: Argument<'_, 'py>,
            ) -> PyResult<Option<Received>> {
                static SPEC: OpSpec = spec(OpType::Recv, "array", "");
                let arguments = Arguments { output: array, peer: src, tag, ..Arguments::default() };
                let mode = Mode { async_op: async_op || src.is_none(), stream, ..Mode::default() };
                Ok(match self.0.get().call(py, &SPEC, &arguments, mode)? {
                    Some(work) if async_op => Some(Received::Later(work)),
                    Some(work) => Some(Received::From(work.source_rank(py)? as i64)),
                    None => src.map(Received::From),
                })
            }

            /// Send `array` to rank `dst` while `out` is filled from rank `src`. They may overlap.
            ///
            /// None for `dst` or `src` is a missing neighbour: that half is left out.
            #[pyo3(signature = (out, array, *, src, dst, tag = 0))]
            fn sendrecv<'py>(
                &self,
                py: Python<'py>,
                out: Argument<'_, 'py>,
                array: Argument<'_, 'py>,
                src: Option<i64>,
                dst: Option<i64>,
                tag: i64,
            ) -> PyResult<()> {
                static SEND: OpSpec = spec(OpType::Send, "", "array");
                static RECV: OpSpec = spec(OpType::Recv, "out", "");
                let comm = self.0.get();
                let describe = |spec, output, input, peer: Option<i64>| {
                    let arguments = Arguments { output, input, peer, tag, ..Arguments::default() };
                    peer.map(|_| comm.describe(py, spec, &arguments)).transpose()
                };
                let send = describe(&SEND, None, array, dst)?;
                let receive = describe(&RECV, out, None, src)?;
                comm.wait(py, |interrupt| {
                    comm.comm.sendrecv(send, receive, WaitOptions { timeout: None, interrupt })
                })
            }

            /// Wait for a message from rank `src`, or from any, and describe it without receiving it.
            ///
            /// With a `timeout`, which may be 0, return None if none has come by then.
            #[pyo3(signature = (src = None, tag = 0, *, timeout = None))]
            fn probe(
                &self,
                py: Python<'_>,
                src: Option<i64>,
                tag: i64,
                timeout: Argument<'_, '_>,
            ) -> PyResult<Option<Envelope>> {
                static SPEC: OpSpec = spec(OpType::Probe, "", "");
                let (comm, arguments) =
                    (self.0.get(), Arguments { peer: src, tag, ..Arguments::default() });
                let mode = Mode { timeout: timeout.map(duration).transpose()?, ..Mode::default() };
                let call = comm.describe(py, &SPEC, &arguments)?;
                let work = comm.submit_calls(py, vec![call], &arguments, mode)?;
                Ok(work.work.matched().map(Envelope::from))
            }

            /// Wait until every rank has called this.
            #[pyo3(signature = (*, async_op = false))]
            fn barrier(
                &self,
                py: Python<'_>,
                #[pyo3(from_py_with = truth)] async_op: bool,
            ) -> PyResult<Option<Work>> {
                static SPEC: OpSpec = spec(OpType::Barrier, "", "");
                self.0.get().call(py, &SPEC, &Arguments::default(), Mode { async_op, ..Mode::default() })
            }
        }
    };
}

ringlet_call::operations!(methods);
