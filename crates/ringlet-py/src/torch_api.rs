//! The part of the torch adapter that every call passes, where Python would cost as much as the
//! call. The adapter hands it all that it knows of torch.

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple, PyType};
use ringlet_call::ReduceOp;
use smallvec::SmallVec;

use crate::call::{Argument, Arguments, OpSpec};
use crate::communicator::{Communicator, Mode};
use crate::setting::duration;

type Object<'py> = Bound<'py, PyAny>;

/// Decides whether a call may skip torch's dispatcher: only if nothing could see the difference.
#[pyclass(frozen, module = "ringlet._core")]
pub(crate) struct Gate {
    /// The classes of tensors that have no behaviour of their own.
    plain: Vec<Py<PyType>>,
    /// Each tells whether something is watching the dispatcher now.
    observers: Vec<Py<PyAny>>,
    is_grad_enabled: Py<PyAny>,
}

#[pymethods]
impl Gate {
    #[new]
    fn new(plain: Vec<Py<PyType>>, observers: Vec<Py<PyAny>>, is_grad_enabled: Py<PyAny>) -> Self {
        Self { plain, observers, is_grad_enabled }
    }

    /// For a call whose first `count` arguments are tensors, or lists of them.
    fn is_open(&self, args: &Bound<'_, PyTuple>, count: usize) -> PyResult<bool> {
        for observer in &self.observers {
            if observer.bind(args.py()).call0()?.is_truthy()? {
                return Ok(false);
            }
        }
        self.are_plain(args.iter().take(count))
    }
}

impl Gate {
    fn are_plain<'py>(&self, operands: impl Iterator<Item = Object<'py>>) -> PyResult<bool> {
        for operand in operands {
            let (py, class) = (operand.py(), operand.get_type_ptr().cast());
            let is_plain = if self.plain.iter().any(|plain| plain.as_ptr() == class) {
                !operand.getattr(intern!(py, "requires_grad"))?.is_truthy()?
                    || !self.is_grad_enabled.bind(py).call0()?.is_truthy()?
            } else {
                operand
                    .cast_exact::<PyList>()
                    .map_or(Ok(false), |list| self.are_plain(list.iter()))?
            };
            if !is_plain {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// A method of torch's ProcessGroup. Its arguments are the output, the input, and then its options,
/// after any split sizes; or for a message its peer, if it names one, and its tag.
#[pyclass(frozen, module = "ringlet._core")]
pub(crate) struct Operation(Row);

/// The attributes of a row of the adapter's table.
#[derive(FromPyObject)]
struct Row {
    spec: Py<OpSpec>,
    /// Each operand comes in a list.
    listed: bool,
    /// Those lists have an entry for each of several calls.
    coalesced: bool,
    /// The hash of each of torch's reduce ops, in the order of [`ReduceOp::ALL`].
    op_hashes: Vec<isize>,
    /// Its instances get the `inner` Work and the `outputs`.
    work_class: Py<PyAny>,
    /// `(op, tensor) -> factor`, for PREMUL_SUM.
    factor_of: Py<PyAny>,
    /// Is told of outputs on the CPU.
    on_write: Option<Py<PyAny>>,
    /// `(comm, args) -> Work | None`, for a call that is refused here.
    otherwise: Option<Py<PyAny>>,
    no_timeout: Py<PyAny>,
}

#[pymethods]
impl Operation {
    #[new]
    fn new(row: Row) -> Self {
        Self(row)
    }

    /// Gives the call's Work; or `None`, if it was blocking and not coalesced.
    fn run<'py>(
        &self,
        comm: &Bound<'py, Communicator>,
        args: &Bound<'py, PyTuple>,
    ) -> PyResult<Option<Object<'py>>> {
        self.0.call(comm.get(), args).or_else(|refusal| {
            let other =
                self.0.otherwise.as_ref().map(|other| other.bind(args.py()).call1((comm, args)));
            other.transpose()?.filter(|work| !work.is_none()).map(Some).ok_or(refusal)
        })
    }
}

impl Row {
    fn spec(&self) -> &ringlet_call::OpSpec {
        &self.spec.get().0
    }

    fn call<'py>(
        &self,
        comm: &Communicator,
        args: &Bound<'py, PyTuple>,
    ) -> PyResult<Option<Object<'py>>> {
        let (py, op_type) = (args.py(), self.spec().op_type);
        let count =
            1 + usize::from(!self.spec().output.is_empty() && !self.spec().input.is_empty());
        let (first, last) = (args.get_item(0)?, args.get_item(args.len() - 1)?);
        let sides = [first.clone(), args.get_item(count - 1)?];
        let (mut shared, mut mode, mut op) = (Arguments::default(), Mode::default(), None);
        if op_type.is_message() {
            (mode.async_op, shared.tag) = (true, last.extract()?);
            shared.peer = (args.len() > 2).then(|| args.get_item(1)?.extract()).transpose()?;
        } else {
            mode.async_op = last.getattr(intern!(py, "asyncOp"))?.is_truthy()?;
            let timeout = last.getattr(intern!(py, "timeout"))?;
            mode.timeout = timeout.gt(&self.no_timeout)?.then(|| duration(&timeout)).transpose()?;
        }
        if op_type.is_rooted() {
            shared.peer = Some(last.getattr(intern!(py, "rootRank"))?.extract()?);
        }
        if op_type.reduces() {
            let hash = op.insert(last.getattr(intern!(py, "reduceOp"))?).hash()?;
            let index = self.op_hashes.iter().position(|&known| known == hash);
            let unknown = || PyValueError::new_err(format!("{op_type}: `op` is no reduce op"));
            shared.op = Some(ReduceOp::ALL[index.ok_or_else(unknown)?]);
        }
        let factor_of = |tensor: &Object<'py>| {
            let op = op.as_ref().filter(|_| shared.op == Some(ReduceOp::PremulSum));
            op.map(|op| self.factor_of.bind(py).call1((op, tensor))).transpose()
        };

        let work = if self.coalesced {
            let describe = |[output, input]: [Object<'py>; 2]| {
                let factor = factor_of(&output)?;
                comm.describe(py, self.spec(), &with(shared, &output, &input, factor.as_ref()))
            };
            let calls = self.pairs(&sides)?.into_iter().map(describe).collect::<PyResult<_>>()?;
            Some(comm.submit_calls(py, calls, &shared, mode)?)
        } else {
            let [output, input] = sides;
            let rows = |index| (args.len() == count + 3).then(|| args.get_item(index)).transpose();
            let (output, input) = (self.operand(output, rows(2)?)?, self.operand(input, rows(3)?)?);
            let factor = factor_of(&output)?;
            comm.call(py, self.spec(), &with(shared, &output, &input, factor.as_ref()), mode)?
        };

        let is_written = shared.peer.is_none_or(|root| root as usize == comm.rank());
        let on_write = self.on_write.as_ref().filter(|_| is_written);
        if work.is_none() && on_write.is_none() {
            return Ok(None);
        }
        let outputs = match first.cast_exact::<PyList>() {
            // The list around a lone operand was made for this call.
            Ok(list) if count == 1 && !self.coalesced => list.clone(),
            _ => {
                let mut outputs = SmallVec::new();
                flatten(first, &mut outputs);
                PyList::new(py, outputs)?
            }
        };
        if let Some(on_write) = on_write
            && let Some(output) = outputs.iter().next()
            && (comm.gpu().is_none() || output.getattr(intern!(py, "is_cpu"))?.is_truthy()?)
        {
            on_write.bind(py).call1((&outputs,))?;
        }
        let Some(inner) = work else { return Ok(None) };
        comm.tell_batch(&outputs)?;
        let work = self.work_class.bind(py).call0()?;
        work.setattr(intern!(py, "inner"), inner)?;
        work.setattr(intern!(py, "outputs"), outputs)?;
        Ok(Some(work))
    }

    fn operand<'py>(&self, given: Object<'py>, rows: Option<Object<'py>>) -> PyResult<Object<'py>> {
        match rows {
            Some(rows) if rows.len()? > 0 => Ok(PyTuple::new(rows.py(), [given, rows])?.into_any()),
            _ if !self.listed => Ok(given),
            _ => match given.len()? {
                1 => given.cast::<PyList>()?.get_item(0),
                // What only the root has.
                0 if self.spec().op_type.is_rooted() => Ok(given),
                count => Err(PyValueError::new_err(format!(
                    "{}: a list of operands has {count} entries, but a rank passes exactly one; \
                     use the coalesced form for several tensors",
                    self.spec().op_type
                ))),
            },
        }
    }

    /// Each call's output and input. Where the outputs are lists, there is one for each rank.
    fn pairs<'py>(&self, [outputs, inputs]: &[Object<'py>; 2]) -> PyResult<Vec<[Object<'py>; 2]>> {
        let (py, inputs) = (inputs.py(), inputs.extract::<Vec<Object<'py>>>()?);
        let one_each = |outputs: &Object<'py>| match outputs.extract::<Vec<Object<'py>>>()? {
            outputs if outputs.len() == inputs.len() => Ok(outputs),
            outputs => Err(PyValueError::new_err(format!(
                "{}: `outputs` has {} entries, but `inputs` {}",
                self.spec().op_type,
                outputs.len(),
                inputs.len()
            ))),
        };
        let outputs = if outputs.get_item(0).is_ok_and(|first| first.is_instance_of::<PyList>()) {
            let by_rank = outputs.try_iter()?.map(|parts| one_each(&parts?));
            let by_rank = by_rank.collect::<PyResult<Vec<_>>>()?;
            let parts = |call: usize| PyList::new(py, by_rank.iter().map(|parts| &parts[call]));
            (0..inputs.len()).map(|call| parts(call).map(Bound::into_any)).collect()
        } else {
            one_each(outputs)
        };
        Ok(outputs?.into_iter().zip(inputs).map(Into::into).collect())
    }
}

fn with<'a, 'py>(
    shared: Arguments<'a, 'py>,
    output: &'a Object<'py>,
    input: &'a Object<'py>,
    factor: Argument<'a, 'py>,
) -> Arguments<'a, 'py> {
    Arguments { output: Some(output), input: Some(input), factor, ..shared }
}

fn flatten<'py>(operand: Object<'py>, tensors: &mut SmallVec<[Object<'py>; 2]>) {
    match operand.cast_exact::<PyList>() {
        Ok(list) => list.iter().for_each(|item| flatten(item, tensors)),
        Err(_) => tensors.push(operand),
    }
}
