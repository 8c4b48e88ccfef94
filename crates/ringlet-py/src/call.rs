//! A front end's arguments, as a checked call.

use std::sync::Arc;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt, PyList, PyTuple};
use ringlet_call::{Buffer, Device, Factor, Kind, Op, Operand, Request, Seat};

use crate::array::buffer_of;
use crate::front::Front;

/// A function of a front end: its kind, and the names of its arguments for errors. One that names
/// no input works in place on its output.
#[pyclass(frozen, module = "ringlet._core")]
pub(crate) struct Form(ringlet_call::Form);

#[pymethods]
impl Form {
    #[new]
    #[pyo3(signature = (kind, *, output = "", input = "", peer = ""))]
    fn new(kind: &str, output: &str, input: &str, peer: &str) -> PyResult<Self> {
        let Some(&kind) = Kind::ALL.iter().find(|known| known.name() == kind) else {
            return Err(PyValueError::new_err(format!("there is no call named {kind:?}")));
        };
        Ok(Self(ringlet_call::Form {
            kind,
            output: output.into(),
            input: input.into(),
            peer: peer.into(),
        }))
    }
}

/// A call that has passed its checks, and can be run by the engine of its device.
#[pyclass(frozen, module = "ringlet._core")]
pub(crate) struct Call(pub(crate) Arc<ringlet_call::Call>);

#[pymethods]
impl Call {
    /// The ordinal of the GPU that its buffers are on, or `None` for the CPU.
    #[getter]
    fn gpu(&self) -> Option<i32> {
        match self.0.device() {
            Device::Cpu => None,
            Device::Cuda(ordinal) => Some(ordinal),
        }
    }

    /// Joins calls of one kind into one for each element type.
    #[staticmethod]
    fn coalesce(calls: Vec<PyRef<'_, Self>>) -> PyResult<Vec<Self>> {
        let joined = ringlet_call::Call::coalesce(&Self::unwrap_all(&calls));
        let joined = joined.map_err(|error| PyValueError::new_err(error.to_string()))?;
        Ok(joined.into_iter().map(Self).collect())
    }
}

impl Call {
    pub(crate) fn unwrap_all(calls: &[PyRef<'_, Self>]) -> Vec<Arc<ringlet_call::Call>> {
        calls.iter().map(|call| call.0.clone()).collect()
    }
}

type Argument<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

/// See `Group.describe`.
pub(crate) struct Arguments<'a, 'py> {
    pub(crate) output: Argument<'a, 'py>,
    pub(crate) input: Argument<'a, 'py>,
    /// An index into `OPS`.
    pub(crate) op: usize,
    pub(crate) factor: Argument<'a, 'py>,
    pub(crate) peer: Option<i64>,
    pub(crate) tag: i64,
}

impl Form {
    #[inline]
    pub(crate) fn describe(
        &self,
        py: Python<'_>,
        front: &Front,
        seat: Seat,
        arguments: Arguments<'_, '_>,
    ) -> PyResult<ringlet_call::Call> {
        let Arguments { output, input, op, factor, peer, tag } = arguments;
        let request = Request {
            output: self.operand(front, output, &self.0.output)?,
            input: if self.0.input.is_empty() {
                Operand::InPlace
            } else {
                self.operand(front, input, &self.0.input)?
            },
            op: Op::ALL.get(op).copied(),
            factor: factor.map(|factor| self.factor(front, factor)).transpose()?,
            peer,
            tag,
        };
        request.check(&self.0, seat).map_err(|error| front.exception(py, &error))
    }

    fn operand(&self, front: &Front, argument: Argument<'_, '_>, name: &str) -> PyResult<Operand> {
        let Some(argument) = argument else { return Ok(Operand::Absent) };
        if let Ok(list) = argument.cast::<PyList>() {
            let buffers = list.iter().map(|array| self.buffer(front, &array, name));
            return Ok(Operand::List(buffers.collect::<PyResult<_>>()?));
        }
        if let Ok(pair) = argument.cast::<PyTuple>() {
            let (array, rows): (Bound<'_, PyAny>, Vec<i64>) = pair.extract().map_err(|_| {
                let complaint =
                    "must be an array, a list of arrays, or an array and its row counts";
                PyTypeError::new_err(format!("{}: `{name}` {complaint}", self.0.kind))
            })?;
            return Ok(Operand::Split(self.buffer(front, &array, name)?, rows));
        }
        Ok(Operand::Whole(self.buffer(front, argument, name)?))
    }

    fn factor(&self, front: &Front, factor: &Bound<'_, PyAny>) -> PyResult<Factor> {
        if factor.is_instance_of::<PyFloat>() || factor.is_instance_of::<PyInt>() {
            return Ok(Factor::Scalar(factor.extract()?));
        }
        Ok(Factor::Tensor(Arc::new(self.buffer(front, factor, "op")?)))
    }

    fn buffer(&self, front: &Front, array: &Bound<'_, PyAny>, name: &str) -> PyResult<Buffer> {
        let py = array.py();
        let second_opinion = |error| match &front.view_of {
            Some(view_of) => match view_of.bind(py).call1((array,))? {
                view if view.is_none() => Err(error),
                view => buffer_of(&view),
            },
            None => Err(error),
        };
        buffer_of(array).or_else(second_opinion).map_err(|error| {
            let message = format!("{}: `{name}` cannot be used: {}", self.0.kind, error.value(py));
            if error.is_instance_of::<PyTypeError>(py) {
                PyTypeError::new_err(message)
            } else {
                PyValueError::new_err(message)
            }
        })
    }
}
