"""The parameters of a method's encoder, kernel and classifier, in one namespace."""

import math
from annotationlib import Format, get_annotations
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import clone

from leafkit._parameters import parse_parameter
from leafkit.errors import InputError
from leafkit.models.adapters import TransformerEncoder, list_estimators
from leafkit.models.classifiers import KernelSVM, is_builtin
from leafkit.models.encoder import Encoder

if TYPE_CHECKING:
    from leafkit.models.method import Method

#: Parameters of leafkit's estimators that `evaluate` derives from `jobs` and `seed`.
_DERIVED_PARAMETERS = ("n_jobs", "random_state")
#: Parameters that hold the steps of a meta-estimator, whose own parameters are listed instead.
_STEP_LISTS = ("steps", "transformer_list", "transformers", "estimators")
#: The named kernels that read each parameter, in `KernelSVM` and in scikit-learn.
_KERNELS_BY_PARAMETER = {
    "gamma": ("rbf", "poly", "polynomial", "sigmoid", "laplacian", "chi2"),
    "degree": ("poly", "polynomial"),
    "coef0": ("poly", "polynomial", "sigmoid"),
}


@dataclass(frozen=True)
class Setting:
    """One parameter of a method.

    Attributes
    ----------
    name : str
        `path`, with the prefix `component__` if an earlier component has that name.
    component : {"encoder", "compare", "classifier"}
    path : str
        The name in the component's `set_params`.
    value : object
    owner : object
        The estimator or kernel that has the parameter.
    is_derived : bool
        Whether `evaluate` sets it.
    no_effect_reason : str
        Why the parameter is not read; empty if it is.
    """

    name: str
    component: str
    path: str
    value: Any
    owner: Any
    is_derived: bool
    no_effect_reason: str

    @property
    def is_listed(self) -> bool:
        """Whether `Method.get_settings` includes the parameter."""
        return not (self.is_derived or self.no_effect_reason)


def list_settings(method: Method) -> list[Setting]:
    """List every parameter of the encoder, the kernel and the classifier, in that order.

    Parameters
    ----------
    method : Method

    Returns
    -------
    list of Setting
    """
    settings: list[Setting] = []
    for component, estimator in _get_components(method).items():
        used_names = {setting.name for setting in settings if setting.is_listed}
        for prefix, owner, parameter, value in _iterate_parameters(estimator):
            path = prefix + parameter
            name = f"{component}__{path}" if path in used_names else path
            is_own = is_builtin(owner) or isinstance(owner, Encoder)
            is_derived = is_own and parameter in _DERIVED_PARAMETERS
            reason = _explain_no_effect(method, owner, parameter)
            settings.append(Setting(name, component, path, value, owner, is_derived, reason))
    return settings


def find_setting(method: Method, name: str) -> Setting:
    """Return the setting with `name`, preferring a listed one, or raise InputError.

    Parameters
    ----------
    method : Method
    name : str
        With or without the prefix of its component.

    Returns
    -------
    Setting
    """
    matches = [x for x in list_settings(method) if name in (x.name, f"{x.component}__{x.path}")]
    if not matches:
        known = ", ".join(method.get_settings())
        raise InputError(f"the method {method.name} has no setting {name}; it has {known}")
    return max(matches, key=lambda setting: setting.is_listed)


def apply_settings(method: Method, values: Mapping[str, Any]) -> Method:
    """Implement `Method.replace_settings`.

    Parameters
    ----------
    method : Method
    values : mapping
        New values by name.

    Returns
    -------
    Method
    """
    changes: dict[str, dict[str, Any]] = {"encoder": {}, "compare": {}, "classifier": {}}
    for name, value in values.items():
        setting = find_setting(method, name)
        if setting.path in changes[setting.component]:
            raise InputError(f"{setting.name} is given twice, once as {name}")
        types = get_annotations(type(setting.owner).__init__, format=Format.FORWARDREF)
        annotation = types.get(setting.path.rpartition("__")[2])
        changes[setting.component][setting.path] = parse_parameter(name, value, annotation)
    components = _get_components(method)
    method = replace(method, **{k: _replace_values(components[k], v) for k, v in changes.items()})
    for setting in list_settings(method):
        if setting.no_effect_reason and changes[setting.component].get(setting.path) is not None:
            raise InputError(
                f"{setting.name} would have no effect in the method {method.name}: "
                + setting.no_effect_reason
            )
    return method


def export_settings(method: Method) -> dict[str, dict[str, Any]]:
    """Implement `Method.export_settings`.

    Parameters
    ----------
    method : Method

    Returns
    -------
    dict
    """
    exported: dict[str, dict[str, Any]] = {"encoder": {}, "classifier": {}}
    for setting in list_settings(method):
        if setting.component == "encoder" and not setting.is_derived:
            exported["encoder"][setting.name] = _convert_to_json(setting.value)
        elif setting.is_listed:
            exported["classifier"][setting.name] = _convert_to_json(setting.value)
    return exported


def _get_components(method: Method) -> dict[str, Any]:
    encoder = method.encoder
    encoder = encoder.transformer if isinstance(encoder, TransformerEncoder) else encoder
    return {"encoder": encoder, "compare": method.compare, "classifier": method.classifier}


def _iterate_parameters(component: Any) -> Iterator[tuple[str, Any, str, Any]]:
    """Yield the prefix, owner, name and value of each parameter that is not itself an estimator."""
    if hasattr(component, "get_params"):
        estimators = list_estimators(component)
        for prefix, owner in estimators.items():
            for name, value in owner.get_params(deep=False).items():
                if name not in _STEP_LISTS and f"{prefix}{name}__" not in estimators:
                    yield prefix, owner, name, value
    elif is_dataclass(component):
        for field in fields(component):
            yield "", component, field.name, getattr(component, field.name)


def _explain_no_effect(method: Method, owner: Any, parameter: str) -> str:
    """Return why `owner` would not read `parameter`, or "" if it would."""
    if parameter == "width" and getattr(owner, "assignment", None) == "hard":
        return "assignment is 'hard'"
    if not hasattr(owner, "kernel"):
        return ""
    if parameter == "kernel" and isinstance(owner, KernelSVM) and method.compare:
        return "its kernel is Method.compare"
    if parameter in _KERNELS_BY_PARAMETER and owner.kernel not in _KERNELS_BY_PARAMETER[parameter]:
        return f"the kernel {_convert_to_json(method.compare or owner.kernel)} does not read it"
    return ""


def _replace_values(component: Any, values: dict[str, Any]) -> Any:
    """Return a validated copy of an estimator or kernel, with `values` by parameter name."""
    if not hasattr(component, "get_params"):
        return replace(component, **values) if values else component
    component = clone(component).set_params(**values)
    for part in list_estimators(component).values():
        if hasattr(part, "check_parameters"):
            part.check_parameters()
    return component


def _convert_to_json(value: Any) -> Any:
    """Return `value` if JSON can hold it, and otherwise a text that names it."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(map(_convert_to_json, value))
    if isinstance(value, dict):
        return {str(key): _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value) if isinstance(value, PurePath) else getattr(value, "__name__", repr(value))
