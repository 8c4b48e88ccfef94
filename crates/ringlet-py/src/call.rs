//! A front end's arguments, as a checked call.

use std::sync::Arc;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt, PyList, PyTuple};
use ringlet_call::{Buffer, CallArgs, Factor, OpType, Operand, ReduceOp};

use crate::array::{Hold, buffer_of, read_known_type};
use crate::frontend::Frontend;

/// A function of a front end: its operation, and the names of its arguments for errors. One that
/// names no input works in place on its output.
#[pyclass(frozen, module = "ringlet._core")]
pub(crate) struct OpSpec(pub(crate) ringlet_call::OpSpec);

#[pymethods]
impl OpSpec {
    #[new]
    #[pyo3(signature = (op_type, *, output = "", input = "", peer = ""))]
    fn new(op_type: &str, output: &str, input: &str, peer: &str) -> PyResult<Self> {
        let Some(&op_type) = OpType::ALL.iter().find(|known| known.name() == op_type) else {
            return Err(PyValueError::new_err(format!("there is no call named {op_type:?}")));
        };
        Ok(Self(ringlet_call::OpSpec {
            op_type,
            output: output.to_owned().into(),
            input: input.to_owned().into(),
            peer: peer.to_owned().into(),
        }))
    }

    #[getter]
    fn name(&self) -> &'static str {
        self.0.op_type.name()
    }
}

pub(crate) type Argument<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

/// An operand is an array, a list with one for each rank, or a pair of an array and the rows that
/// each rank has of it. That of a call on objects is a list of buffers for each object.
#[derive(Clone, Copy, Default)]
pub(crate) struct Arguments<'a, 'py> {
    pub(crate) output: Argument<'a, 'py>,
    pub(crate) input: Argument<'a, 'py>,
    pub(crate) op: Option<ReduceOp>,
    pub(crate) factor: Argument<'a, 'py>,
    pub(crate) peer: Option<i64>,
    pub(crate) tag: i64,
}

/// Reads the arguments of one function of a front end.
pub(crate) struct Reader<'a> {
    pub(crate) spec: &'a ringlet_call::OpSpec,
    pub(crate) frontend: &'a Frontend,
    pub(crate) hold: Hold,
}

impl Reader<'_> {
    /// Fills in `args` where they lie. Each move of what was only just written stalls the core.
    #[inline(always)]
    pub(crate) fn read(&self, arguments: &Arguments<'_, '_>, args: &mut CallArgs) -> PyResult<()> {
        let Arguments { output, input, op, factor, peer, tag } = *arguments;
        (args.op, args.peer, args.tag) = (op, peer, tag);
        self.operand(output, &self.spec.output, &mut args.output)?;
        if self.spec.input.is_empty() {
            args.input = Operand::InPlace;
        } else {
            self.operand(input, &self.spec.input, &mut args.input)?;
        }
        if let Some(factor) = factor {
            args.factor = Some(self.factor(factor)?);
        }
        Ok(())
    }

    fn operand(&self, argument: Argument<'_, '_>, name: &str, into: &mut Operand) -> PyResult<()> {
        if let Some(argument) = argument
            && !read_known_type(argument, self.hold, |buffer| *into = Operand::Whole(buffer))
        {
            *into = self.other_operand(argument, name)?;
        }
        Ok(())
    }

    fn other_operand(&self, argument: &Bound<'_, PyAny>, name: &str) -> PyResult<Operand> {
        if self.spec.op_type.moves_objects() {
            let parts: Vec<Vec<Bound<'_, PyAny>>> = argument.extract()?;
            let read = |part: &Vec<_>| part.iter().map(|array| self.buffer(array, name)).collect();
            return Ok(Operand::Joined(parts.iter().map(read).collect::<PyResult<_>>()?));
        }
        if let Ok(list) = argument.cast::<PyList>() {
            let buffers = list.iter().map(|array| self.buffer(&array, name));
            return Ok(Operand::List(buffers.collect::<PyResult<_>>()?));
        }
        if let Ok(pair) = argument.cast::<PyTuple>() {
            let (array, rows): (Bound<'_, PyAny>, Vec<i64>) = pair.extract().map_err(|_| {
                let message = "must be an array, a list of arrays, or an array and its row counts";
                PyTypeError::new_err(format!("{}: `{name}` {message}", self.spec.op_type))
            })?;
            return Ok(Operand::Split(self.buffer(&array, name)?, rows));
        }
        Ok(Operand::Whole(self.buffer(argument, name)?))
    }

    fn factor(&self, factor: &Bound<'_, PyAny>) -> PyResult<Factor> {
        if factor.is_instance_of::<PyFloat>() || factor.is_instance_of::<PyInt>() {
            return Ok(Factor::Scalar(factor.extract()?));
        }
        Ok(Factor::Tensor(Arc::new(self.buffer(factor, "op")?)))
    }

    fn buffer(&self, array: &Bound<'_, PyAny>, name: &str) -> PyResult<Buffer> {
        let py = array.py();
        let second_opinion = |error| match &self.frontend.view_of {
            Some(view_of) => match view_of.bind(py).call1((array,))? {
                view if view.is_none() => Err(error),
                view => buffer_of(&view, self.hold),
            },
            None => Err(error),
        };
        buffer_of(array, self.hold).or_else(second_opinion).map_err(|error| {
            let op_type = self.spec.op_type;
            let message = format!("{op_type}: `{name}` cannot be used: {}", error.value(py));
            if error.is_instance_of::<PyTypeError>(py) {
                PyTypeError::new_err(message)
            } else {
                PyValueError::new_err(message)
            }
        })
    }
}
