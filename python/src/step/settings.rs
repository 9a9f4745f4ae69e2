//! Reads the settings of one of Python's optimizers, so that the ranks can compare them.

use std::collections::BTreeMap;
use std::fmt::Write;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyTuple};
use twox_hash::XxHash3_64;

/// The stub's `Replica.settings()`.
#[derive(FromPyObject)]
pub struct OptimizerSettings<'py>(
    /// The name of the optimizer's class.
    String,
    /// The keys of a group that are settings. A script may keep anything under other keys.
    Vec<Bound<'py, PyAny>>,
    /// The groups of parameters.
    Vec<Bound<'py, PyDict>>,
);

impl OptimizerSettings<'_> {
    /// This runs in each step, so it makes no names.
    pub fn digest(&self) -> PyResult<u64> {
        let Self(class, keys, groups) = self;
        let mut text = class.clone();
        for group in groups {
            for key in keys {
                if let Some(value) = group.get_item(key)? {
                    write_value(&mut text, &value);
                    text.push(';');
                }
            }
        }
        Ok(XxHash3_64::oneshot(text.as_bytes()))
    }

    /// Each value by its name.
    pub fn describe(&self) -> PyResult<BTreeMap<String, String>> {
        let Self(class, keys, groups) = self;
        let mut all = BTreeMap::from([
            ("the optimizer's class".into(), class.clone()),
            ("the number of param_groups".into(), groups.len().to_string()),
        ]);
        for (index, group) in groups.iter().enumerate() {
            for key in keys {
                if let Some(value) = group.get_item(key)? {
                    let name = format!("the optimizer's param_groups[{index}][{key:?}]");
                    write_value(all.entry(name).or_default(), &value);
                }
            }
        }
        Ok(all)
    }
}

/// Equal numbers give the same text, whatever their types. All other objects give one text, because
/// a string may well name this rank's device. So does a tensor on a GPU, for which the host would wait.
fn write_value(text: &mut String, value: &Bound<'_, PyAny>) {
    if value.is_none() {
        text.push_str("None");
    } else if let Ok(flag) = value.cast::<PyBool>() {
        text.push_str(if flag.is_true() { "True" } else { "False" });
    } else if value.is_instance_of::<PyTuple>() || value.is_instance_of::<PyList>() {
        text.push('(');
        for (index, item) in value.try_iter().into_iter().flatten().flatten().enumerate() {
            text.push_str(if index == 0 { "" } else { ", " });
            write_number(text, &item);
        }
        text.push(')');
    } else {
        write_number(text, value);
    }
}

fn write_number(text: &mut String, value: &Bound<'_, PyAny>) {
    let is_plain = value.is_instance_of::<PyFloat>() || value.is_instance_of::<PyInt>();
    let is_on_gpu = || value.getattr(intern!(value.py(), "is_cuda")).and_then(|it| it.is_truthy());
    let is_readable = is_plain || !is_on_gpu().unwrap_or(false);
    match is_readable.then(|| value.extract::<f64>()) {
        Some(Ok(number)) => write!(text, "{number:?}").expect("a String takes any text"),
        _ => text.push_str("an object"),
    }
}
