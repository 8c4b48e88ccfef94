//! NumPy's records, which are moved whole, gaps included.

use std::iter::successors;

use pyo3::prelude::*;
use pyo3::types::PyDict;

/// NumPy shortens its own chains of bases, but any object may be one.
const MOST_BASES: usize = 16;

type Any<'py> = Bound<'py, PyAny>;

/// Whether the gaps in `exporter`'s records may be another array's fields, as in `a[["x", "y"]]`.
/// The buffer protocol shows those as padding.
pub(super) fn hide_fields<'py>(exporter: &Any<'py>) -> PyResult<bool> {
    let modules = exporter.py().import("sys")?.getattr("modules")?.cast_into::<PyDict>()?;
    let Some(numpy) = modules.get_item("numpy")?.filter(|it| !it.is_none()) else {
        return Ok(false);
    };
    let ndarray = numpy.getattr("ndarray")?;
    let base = |it: &Any<'py>| it.getattr("base").or_else(|_| it.getattr("obj")).ok();
    let chain = successors(Some(exporter.clone()), base).take(MOST_BASES);
    let mut arrays = chain.filter(|it| it.is_instance(&ndarray).unwrap_or(false));
    let (Some(own), Some(whole)) = (arrays.next(), arrays.last()) else { return Ok(false) };
    let own = own.getattr("dtype")?;
    let (size, own_fields) = (size_of(&own)?, fields(&own)?);

    let (mut types, mut is_known) = (vec![whole.getattr("dtype")?], false);
    while let Some(dtype) = types.pop() {
        let all = fields(&dtype)?;
        let has = |(name, _): &(String, _)| all.iter().any(|(other, _)| other == name);
        if dtype.eq(&own)? {
            is_known = true;
        } else if size_of(&dtype)? == size
            && own_fields.len() < all.len()
            && own_fields.iter().all(has)
        {
            return Ok(true);
        }
        for (_, field) in all {
            types.push(field.getattr("base")?);
        }
    }
    // Over plain bytes, only the gaps of a C struct are surely nobody's.
    Ok(!is_known && size > size_of(&numpy.call_method1("dtype", (own_fields, true))?)?)
}

fn size_of(dtype: &Any<'_>) -> PyResult<usize> {
    dtype.getattr("itemsize")?.extract()
}

fn fields<'py>(dtype: &Any<'py>) -> PyResult<Vec<(String, Any<'py>)>> {
    let names: Option<Vec<String>> = dtype.getattr("names")?.extract()?;
    names.into_iter().flatten().map(|name| dtype.get_item(&name).map(|it| (name, it))).collect()
}
