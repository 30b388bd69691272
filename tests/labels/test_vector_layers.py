"""Selecting layers and class fields, also from the folders of KML files."""

import shutil
import zipfile

import pytest
import shapely
from labelled import BOX_NAMES, BOXES, GRID, POINTS_LON_LAT, open_features, read_box_names
from rasters import to_map_coordinates, write_features

from mrhmm_geo.errors import InputError
from mrhmm_geo.labels.opening import open_labels

BOX_CENTROIDS = shapely.centroid(BOXES)


def write_kml(path, *placemarks):
    """Write a point in each of `BOXES` in turn. A placemark is its folder and its name."""
    folders = {}
    for index, (title, name) in enumerate(placemarks):
        x, y = POINTS_LON_LAT[index % 3]
        point = f"<Point><coordinates>{x},{y},0</coordinates></Point>"
        placemark = (
            f"<Placemark><name>{name}</name><description>{index}a</description>{point}</Placemark>"
        )
        folders[title] = folders.get(title, "") + placemark
    body = "".join(
        f"<Folder><name>{name}</name>{content}</Folder>" for name, content in folders.items()
    )
    text = f'<kml xmlns="http://www.opengis.net/kml/2.2"><Document>{body}</Document></kml>'
    if path.suffix == ".kmz":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("doc.kml", text)
    else:
        path.write_text(text, "utf-8")
    return path


def test_read_vector_labels_infers_or_lists_field_and_layer(tmp_path):
    assert len(open_features(tmp_path, id=[1, 2, 3], area=[0.5] * 3, kind=[1, 1, 2]).legend) == 2
    with pytest.raises(InputError, match="`field` with one of: old, new"):
        open_features(tmp_path, old=[1, 2, 3], new=[1, 1, 2])
    with pytest.raises(InputError, match="no field 'kind'"):
        open_features(tmp_path, field="kind", old=[1, 2, 3])
    with pytest.raises(InputError, match="fractions"):
        open_features(tmp_path, field="area", area=[0.5, 1, 2])
    path = write_features(tmp_path / "a.gpkg", BOXES[:1], layer="second", kind=[5])
    with pytest.raises(InputError, match="`layer` with one of: a, second"):
        open_labels(path, GRID)
    assert open_labels(path, GRID, layer="Second").legend.codes == (5,)


def test_read_vector_labels_applies_options_to_files_that_have_them(tmp_path):
    first = write_features(tmp_path / "a.shp", BOXES[:1], name=["wood"], site=["north"])
    second = tmp_path / "b.gpkg"
    write_features(second, BOXES[:1], layer="old", label=["sand"], by=["me"])
    write_features(second, BOXES[1:], layer="new", label=["lake", None], rank=[7, 8], by=["a", "b"])
    labels = open_labels([first, second], GRID, field="name,label", layer="new")
    assert read_box_names(labels) == ["wood", "lake", None]
    assert labels.legend.codes == (1, 2)
    both = open_labels(second, GRID, field="label", layer="old,new")
    assert read_box_names(both) == ["sand", "lake", None]
    with pytest.raises(InputError, match="no layer 'newer'"):
        open_labels([first, second], GRID, field="name,label", layer="old,newer")


def test_read_vector_labels_adds_no_class_for_an_unfilled_file(tmp_path):
    first = write_features(tmp_path / "a.gpkg", BOXES[:2], name=["wood", "lake"])
    unfilled = write_features(tmp_path / "more.gpkg", BOXES[2:], name=[""])
    assert read_box_names(open_labels([first, unfilled], GRID, field="name")) == [
        "wood",
        "lake",
        None,
    ]
    with pytest.raises(InputError, match="'more' is none of their classes"):
        open_labels([first, unfilled], GRID)
    titled = write_features(tmp_path / "Lake.gpkg", BOXES[2:])
    assert read_box_names(open_labels([first, titled], GRID)) == ["wood", "lake", "lake"]


@pytest.mark.parametrize("values", [["wood 1", "wood 2", "lake_1"], list(range(12))])
def test_read_vector_labels_rejects_a_class_per_feature(tmp_path, values):
    path = write_features(tmp_path / "a.gpkg", BOXES[:1] * len(values), name=values)
    with pytest.raises(InputError, match=r"'name' of .*a\.gpkg.*a class of its own"):
        open_labels(path, GRID)


def test_read_vector_labels_accepts_a_few_classes_of_one_feature(tmp_path):
    names = ["type 1", "type 2", "type 3"]
    assert (
        read_box_names(open_labels(write_features(tmp_path / "a.shp", BOXES, a=names), GRID))
        == names
    )


def test_read_vector_labels_uses_file_or_layer_titles(tmp_path):
    (directory := tmp_path / "classes").mkdir()
    for name, shapes in ("forêt", BOXES[::2]), ("eau", BOXES[1:2]):
        fields = {"Id": [0] * len(shapes), "surveyor": ["A"] * len(shapes)}
        write_features(directory / f"{name}.shp", shapes, **fields)
        write_features(tmp_path / "layers.gpkg", shapes, layer=name)
    packed = shutil.make_archive(directory, "zip", directory)
    for argument in (
        directory,
        directory / "*.shp",
        list(directory.iterdir()),
        packed,
        tmp_path / "layers.gpkg",
    ):
        labels = open_labels(argument, GRID)
        assert read_box_names(labels) == BOX_NAMES
        assert labels.is_vector
        assert not labels.has_user_codes


def test_read_vector_labels_needs_a_choice_between_field_and_titles(tmp_path, caplog):
    write_features(tmp_path / "forêt.shp", BOXES[::2], surveyor=["A", "B"])
    write_features(tmp_path / "eau.shp", BOXES[1:2], surveyor=["A"])
    with pytest.raises(InputError, match="`field='surveyor'` or `field='layer'`"):
        open_labels(tmp_path, GRID)
    assert read_box_names(open_labels(tmp_path, GRID, field="layer")) == BOX_NAMES
    with caplog.at_level("INFO"):
        assert read_box_names(open_labels(tmp_path, GRID, field="surveyor")) == ["A", "A", "B"]
    assert "from the field 'surveyor'" in caplog.text


@pytest.mark.parametrize("name", ["a.kml", "a.kmz"])
@pytest.mark.parametrize(
    "placemarks",
    [
        [("samples", name) for name in BOX_NAMES],
        list(zip(["north", "north", "south"], BOX_NAMES, strict=True)),
        list(zip(BOX_NAMES, ["Untitled Polygon", "Untitled Path", "Untitled Path"], strict=True)),
        list(zip(BOX_NAMES, ["plot 1", "plot 1", "plot 2"], strict=True)),
    ],
)
def test_read_vector_labels_uses_kml_placemark_names_or_titles(tmp_path, name, placemarks):
    assert read_box_names(open_labels(write_kml(tmp_path / name, *placemarks), GRID)) == BOX_NAMES


def test_read_vector_labels_needs_a_field_for_an_ambiguous_kml(tmp_path):
    path = write_kml(tmp_path / "a.kml", *[("wood", "oak"), ("wood", "ash"), ("water", "pond")] * 2)
    with pytest.raises(InputError, match="`field='Name'` or `field='layer'`"):
        open_labels(path, GRID)
    assert read_box_names(open_labels(path, GRID, field="Name")) == ["oak", "ash", "pond"]
    assert read_box_names(open_labels(path, GRID, field="layer")) == ["wood", "wood", "water"]


def test_read_vector_labels_resolves_nested_kml_folders(tmp_path):
    def write_nested_kml(years):
        placemarks = (
            f"<Folder><name>{name}</name><Folder><name>{year}</name><Placemark><Point>"
            f"<coordinates>{x},{y}</coordinates></Point></Placemark></Folder></Folder>"
            for name, year, (x, y) in zip(BOX_NAMES, years, POINTS_LON_LAT, strict=True)
        )
        (tmp_path / "a.kml").write_text(
            f"<kml><Document>{''.join(placemarks)}</Document></kml>", "utf-8"
        )
        return tmp_path / "a.kml"

    assert read_box_names(open_labels(write_nested_kml([2024] * 3), GRID)) == BOX_NAMES
    with pytest.raises(InputError, match=r"folder1'` \(forêt, eau\) or .*folder2'` \(1, 2\)"):
        open_labels(path := write_nested_kml([1, 1, 2]), GRID)
    assert read_box_names(open_labels(path, GRID, field="folder1")) == BOX_NAMES
    assert read_box_names(open_labels(path, GRID, field="folder2")) == ["1", "1", "2"]


@pytest.mark.parametrize("member", ["doc.kml", "survey.kml", "files/survey.kml"])
def test_read_vector_labels_finds_the_main_file_of_a_kmz(tmp_path, member):
    coordinates = shapely.get_coordinates(to_map_coordinates(BOX_CENTROIDS, "EPSG:4326"))
    folders = "".join(
        f"<Folder><name>{name}</name><Folder><name>2024</name><Placemark><Point>"
        f"<coordinates>{x},{y}</coordinates></Point></Placemark></Folder></Folder>"
        for name, (x, y) in zip(BOX_NAMES, coordinates, strict=True)
    )
    with zipfile.ZipFile(tmp_path / "a.kmz", "w") as archive:
        archive.writestr(member, f"<kml><Document>{folders}</Document></kml>")
    assert read_box_names(open_labels(tmp_path / "a.kmz", GRID)) == BOX_NAMES


@pytest.mark.parametrize(("id_field", "copies"), [("osm_id", 1), ("parcel_id", 4)])
def test_read_vector_labels_ignores_a_field_of_unique_ids(tmp_path, id_field, copies):
    fields = {"fclass": BOX_NAMES * copies, id_field: [f"w{n}" for n in range(3 * copies)]}
    assert read_box_names(open_features(tmp_path, BOXES * copies, **fields)) == BOX_NAMES
