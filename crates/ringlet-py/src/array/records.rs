//! NumPy's records, which are moved whole, gaps included.

use pyo3::prelude::*;
use pyo3::types::PyDict;

/// Whether the gaps in `exporter`'s records may be another array's fields, as in `a[["x", "y"]]`.
/// The buffer protocol shows those as padding.
pub(super) fn hide_fields(exporter: &Bound<'_, PyAny>) -> PyResult<bool> {
    let py = exporter.py();
    let numpy = py.import("sys")?.getattr("modules")?.cast_into::<PyDict>()?.get_item("numpy")?;
    let Some(numpy) = numpy.filter(|it| !it.is_none()) else { return Ok(false) };
    let ndarray = numpy.getattr("ndarray")?;
    if !exporter.is_instance(&ndarray)? {
        return Ok(false);
    }
    let mut whole = exporter.clone();
    while let base = whole.getattr("base")?
        && base.is_instance(&ndarray)?
    {
        whole = base;
    }
    let (own, whole) = (exporter.getattr("dtype")?, whole.getattr("dtype")?);
    if own.eq(&whole)? {
        return Ok(false);
    }
    let size = |dtype: &Bound<'_, PyAny>| dtype.getattr("itemsize")?.extract::<usize>();
    let names = |dtype: &Bound<'_, PyAny>| -> PyResult<Vec<String>> {
        Ok(dtype.getattr("names")?.extract::<Option<_>>()?.unwrap_or_default())
    };
    let (own_names, all_names) = (names(&own)?, names(&whole)?);
    let fields = own_names.iter().map(|name| Ok((name, own.get_item(name)?)));
    let layout = (fields.collect::<PyResult<Vec<_>>>()?, own.getattr("isalignedstruct")?);
    let has_more_than_padding = size(&own)? > size(&numpy.call_method1("dtype", layout)?)?;
    // A small field fits where alignment would leave a gap.
    let is_selection = size(&own)? == size(&whole)?
        && own_names.len() < all_names.len()
        && own_names.iter().all(|name| all_names.contains(name));
    Ok(has_more_than_padding || is_selection)
}
