"""The field for each option of an operator, chosen by its kind."""

from collections.abc import Iterable

from napari.components import ViewerModel

from napari_medgpu.core import kinds
from napari_medgpu.core.markers import NoField
from napari_medgpu.core.operator import Operator
from napari_medgpu.core.options import Option
from napari_medgpu.plugin.forms import fields, layer_fields
from napari_medgpu.plugin.forms.atlas_field import AtlasField
from napari_medgpu.plugin.forms.fields import Field
from napari_medgpu.plugin.forms.maps_field import Maps
from napari_medgpu.regions.options import AtlasFile


def fields_for(operator: Operator, own: Iterable[Field], viewer: ViewerModel) -> dict[str, Field]:
    """In the order of the signature. A panel's `own` fields take the place of the usual ones of their names."""
    given = {field.name: field for field in own}
    made = {}
    for name, option in operator.options.items():
        if (option.is_setting or name == "device") and NoField not in option:
            made[name] = given.get(name) or _field_for(option, is_input=option is operator.input)
            if not hasattr(made[name], "option"):  # one that several operators share is built once
                made[name].build(option, viewer)
    return made


def _field_for(option: Option, *, is_input: bool) -> Field:
    match option.kind:
        case kinds.ImageFile() if is_input:
            return Maps() if option.kind.repeats else layer_fields.Scan()
        case AtlasFile():
            return AtlasField()
        case kinds.MaskAboveLevel():
            return layer_fields.MaskAbove()
        case kinds.ImageOrNumber():
            return fields.FileOrNumber()
        case kinds.Several():
            return fields.Ticks()
        case kind if kind.repeats:
            return fields.Lines()
        case kinds.ImageFile():
            return layer_fields.Mask()
        case kinds.Switch() if option.default is not None:
            return fields.Switch()
        case kind if isinstance(kind, kinds.Switch | kinds.Choice) or option.label.titles:
            return fields.Choice()
        case kinds.Count():
            return fields.Index() if option.default is None and option.label.start is None else fields.Count()
        case kinds.Amount():
            return fields.Amount()
        case kinds.Folder():
            return fields.Folder()
    return fields.Text()
