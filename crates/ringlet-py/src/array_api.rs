//! The calls of `ringlet.Communicator`, made from the table of operations. A Python frame
//! would be a quarter of a small call.
#![allow(clippy::too_many_arguments, reason = "they are the arguments in Python")]

use std::borrow::Cow;
use std::fmt::Display;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use ringlet_call::{OpSpec, OpType, ReduceOp};
use ringlet_work::setting::choice;

use crate::call::{Argument, Arguments};
use crate::communicator::{Communicator, Mode};
use crate::work::Work;

const fn spec(op_type: OpType, output: &'static str, input: &'static str) -> OpSpec {
    let (output, input) = (Cow::Borrowed(output), Cow::Borrowed(input));
    let peer = match op_type {
        OpType::Send => "dst",
        OpType::Recv => "src",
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
    op.extract().map_err(|_| no_such_op(format_args!("{op:?}")))
}

fn truth(value: &Bound<'_, PyAny>) -> PyResult<bool> {
    value.is_truthy()
}

#[derive(IntoPyObject)]
enum Received {
    From(i64),
    Later(Work),
}

/// The base of `ringlet.Communicator`.
#[pyclass(frozen, subclass, module = "ringlet._core")]
pub(crate) struct ArrayApi(Py<Communicator>);

macro_rules! methods {
    ($($(#[$doc:meta])* $variant:ident $name:ident ($output:ident $(, $input:ident)?)
       $(at $root:ident)? $(by $op:ident)? [$($arity:tt)*] $(else [$($leaf:tt)*])?: $sizes:ident;)*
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
                $output, $($input,)? $($root,)? $($op = "sum",)? *, async_op = false, stream = None
            ))]
            fn $name<'py>(
                &self,
                py: Python<'py>,
                $output: Argument<'_, 'py>,
                $($input: Argument<'_, 'py>,)?
                $($root: i64,)?
                $(#[pyo3(from_py_with = op_name)] $op: &str,)?
                #[pyo3(from_py_with = truth)] async_op: bool,
                stream: Argument<'_, 'py>,
            ) -> PyResult<Option<Work>> {
                static SPEC: OpSpec =
                    spec(OpType::$variant, stringify!($output), concat!($(stringify!($input))?));
                let arguments = Arguments {
                    output: $output,
                    $(input: $input,)?
                    $(peer: Some($root),)?
                    $(op: Some(op_named($op)?),)?
                    ..Arguments::default()
                };
                self.0.get().call(py, &SPEC, &arguments, Mode { async_op, stream, ..Mode::default() })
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
