"""Label files that are workbooks, or that have been through a spreadsheet, give the classes that were meant."""

import csv
import datetime
import io
import re
import zipfile
from pathlib import Path

import openpyxl
import pytest

from fewshot_gp._util.rewritten import is_rewritten
from fewshot_gp.api.answers import Answer, AnswerColumns
from fewshot_gp.api.writing import holds_answers, write_csv, write_workbook
from fewshot_gp.data.own.duplicates import COPY, Finding
from fewshot_gp.data.own.joining import read_listings
from fewshot_gp.data.own.layouts import read_listing
from fewshot_gp.errors import FewShotError
from fewshot_gp.runs.review import write_review
from tests.data.own.test_own_images import make, own, screen

REWRITTEN = [
    *(("007", "7"), ("1.10", "1.1"), ("1,10", "1,1"), ("+5", "5"), ("3.0", "3"), ("true", "TRUE"), ("5.5%", "5.50%")),
    *(("1E5", "1.00E+05"), ("1E5", "100000"), ("123456789012", "1.23457E+11"), ("1:5", "01:05")),
    ("12345678901234567", "12345678901234500"),
    *(("1-2", "02-Jan"), ("1-2", "1-Feb"), ("1-2", "01. Feb"), ("1-2", "1月2日"), ("3/4", "2026-03-04")),
    *(("MARCH1", "1-Mar"), ("SEPT2", "Sep-02"), ("10-50", "Oct-50"), ("2024-01-05", "1/5/2024")),
    *(("héron", "hÃ©ron"), ("voilà", "voilÃ"), ("héron", "h√©ron"), ("чайка", "С‡Р°Р№РєР°"), ("чайка", "?????")),
]


def files(count, folder="photos"):
    """No listing decodes them, so they need only differ."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    paths = [Path(folder, f"{number}.png") for number in range(count)]
    for path in paths:
        path.write_bytes(bytes(path))
    return paths


def save(file, rows, **more_sheets):
    if file.endswith(".csv"):
        with Path(file).open("w", encoding="utf-8-sig", newline="") as stream:
            csv.writer(stream).writerows(rows)
        return Path(file)
    workbook = openpyxl.Workbook()
    sheets = {workbook.active: rows} | {workbook.create_sheet(name): x for name, x in more_sheets.items()}
    for sheet, sheet_rows in sheets.items():
        for row in sheet_rows:
            sheet.append(row)
    workbook.save(file)
    return Path(file)


def label_file(labels, file="labels.csv"):
    return save(file, [["path", "label"], *zip(map(str, files(len(labels))), labels, strict=True)])


def labels_of(file, classes=()):
    found = {path: name for name, paths in read_listing(Path(file), classes).merged().items() for path in paths}
    return [found[path] for path in sorted(found)]


def answers(names, examples=()):
    return [Answer(str(x), name, 0.9, 0.1, False, 0.2, [name], {name: 0.9}, [*examples], True) for x, name in names]


def predictions(guesses, classes, examples=()):
    """Returns the rows that `predict` writes, all checked."""
    found = answers(zip(files(len(guesses)), guesses, strict=True), examples)
    write_csv(found, text := io.StringIO(), AnswerColumns(1, len(examples), classes))
    return [row | {"checked": "x"} for row in csv.DictReader(io.StringIO(text.getvalue()))]


def through_excel(rows, rewrite):
    return save("corrected.csv", [list(rows[0]), *([rewrite.get(x, x) for x in row.values()] for row in rows)])


@pytest.mark.parametrize(("name", "cell"), REWRITTEN)
def test_a_rewritten_label_is_restored_from_a_models_classes(name, cell):
    assert labels_of(label_file([cell, "gull"]), [name, "gull"]) == [name, "gull"]
    assert f"{cell} as {name}" in read_listing(Path("labels.csv"), [name]).notes[0]


@pytest.mark.parametrize(("name", "cell"), [pair for pair in REWRITTEN if pair[0].isascii()])
def test_predictions_record_the_names_that_a_spreadsheet_rewrites(name, cell):
    rows = predictions([name, "gull", "gull"], [name, "gull"])
    rows[1] |= {"label": name, "checked": ""}
    assert labels_of(through_excel(rows, {name: cell})) == [name, name, "gull"]


@pytest.mark.parametrize(
    ("cell", "name"),
    [("007", "7"), ("2-1", "1-2"), ("2/1/2024", "1/2/2024"), ("01-Feb", "02-Jan"), ("8", "007"), ("heron", "héron")],
)
def test_other_names_are_not_taken_for_rewritten_ones(cell, name):
    assert not is_rewritten(cell, name)
    assert labels_of(label_file([cell]), [name]) == [cell]


def test_ordinary_classes_add_no_column_to_the_predictions():
    assert list(predictions(["gull"], ["gull", "héron", "0", "12"])[0])[-1] == "full_path"


def test_predictions_without_that_record_or_a_byte_order_mark_are_restored_too():
    rows = predictions(["007", "héron", "héron", "mésange"], [], ["photos/007/a.png"])
    Path(rows[3]["path"]).rename("photos/été.png")
    rows[3] |= {"path": "photos/Ã©tÃ©.png", "full_path": str(Path("photos/Ã©tÃ©.png").absolute())}
    rows[2]["label"] = "typed"
    rewrite = {"007": "7", "héron": "hÃ©ron", "mésange": "mÃ©sange", "typed": "héron"}
    file = through_excel(rows, rewrite)
    assert labels_of(file) == ["007", "héron", "héron", "mésange"]
    assert read_listing(file).merged()["mésange"][0].is_file()


@pytest.mark.parametrize("classes", [["007", "07"], ["007", "7"]])
def test_classes_that_a_spreadsheet_has_made_one_are_refused(classes):
    rows = predictions(classes, classes)
    assert labels_of(through_excel(rows, {})) == classes
    with pytest.raises(FewShotError, match=f"Line 2 .* label 7, which could stand for 007 or {classes[1]}"):
        labels_of(through_excel(rows, dict.fromkeys(classes, "7")))


def test_two_spellings_in_one_file():
    assert labels_of(label_file(["1-2", "02-Jan", "héron", "hÃ©ron"])) == ["1-2", "1-2", "héron", "héron"]
    assert labels_of(file := label_file(["007", "7"])) == ["007", "7"]
    assert "007 and 7, which stay two classes" in read_listing(file).notes[0]
    assert labels_of(label_file(["007", "7"], "text.xlsx")) == ["007", "7"]
    for file, classes in [(label_file(["007", "7"]), ["007"]), (label_file(["007", 7], "typed.xlsx"), [])]:
        with pytest.raises(FewShotError, match="could stand for 007 or 7"):
            labels_of(file, classes)


def test_a_model_is_evaluated_on_its_own_classes():
    paths = sorted(make(names=["a", "b"], count=1).glob("*/*"))
    images = own(save("labels.csv", [["path", "label"], [paths[0], "02-Jan"], [paths[1], "7"]]))
    assert images.content()
    assert list(images.for_testing(screen(), ["007", "1-2"]).stages["test"].images) == paths[::-1]


def test_the_review_has_a_byte_order_mark_and_plain_line_ends():
    write_review(Path("review.csv"), [Finding(COPY, Path("a.png"), "héron", Path("b.png"), "héron")])
    header, row, end = Path("review.csv").read_bytes().decode().split("\r\n")
    assert (header[:8], row, end) == ("\ufefffinding", "copy,a.png,héron,b.png,héron,", "")


def test_one_source_restores_anothers_labels_in_any_order():
    files(1, "folders/1.10")
    sources = [label_file(["7", "1.1"], "a.csv"), label_file(["007"], "b.csv"), Path("folders")]
    for paths in (sources, sources[::-1]):
        assert list(read_listings(paths)[Path("a.csv")].merged()) == ["007", "1.10"]


def test_rewritten_ids_find_their_images():
    for path, name in zip(files(4), ["007", "1-2", "123456789012", "123456789013"], strict=True):
        path.rename(path.with_stem(name))
    found = read_listing(save("labels.csv", [["id", "label"], ["7", "a"], ["02-Jan", "b"]]))
    assert found.merged() == {"a": [Path("photos/007.png")], "b": [Path("photos/1-2.png")]}
    with pytest.raises(FewShotError, match=r"1.23457E\+11 could be any of"):
        read_listing(save("labels.csv", [["id", "label"], ["1.23457E+11", "a"]]))


def test_a_workbooks_values_are_read_as_they_are_shown():
    day = datetime.datetime(2026, 1, 2)
    workbook = openpyxl.load_workbook(label_file([3.0, 2.5, True, day, 8, 1.1, 0.25, 0.26, "gull", None], "a.xlsx"))
    for cell, number_format in {"B6": "000", "B7": "0.00", "B8": "0%", "B9": "0.0"}.items():
        workbook.active[cell].number_format = number_format
    workbook.active.merge_cells("B10:B11")
    workbook.save("a.xlsx")
    assert labels_of("a.xlsx") == ["3", "2.5", "TRUE", "2026-01-02", "008", "1.10", "25%", "0.26", "gull", "gull"]
    assert labels_of("a.xlsx", ["1-2", "true"])[2:4] == ["true", "1-2"]


def test_the_sheet_with_the_labels_is_found():
    first, second = ([[], [None, "path", "label"], [None, str(path), "gull"]] for path in files(2))
    notes = [["id", "meaning"], [1, "gull"]]
    assert labels_of(save("a.xlsx", notes, labels=first)) == ["gull"]
    assert list(read_listing(save("a.xlsx", notes, Train=first, Test=second)).stages) == ["train", "test"]
    with pytest.raises(FewShotError, match="several sheets: Sheet, old"):
        labels_of(save("a.xlsx", first, old=second))
    workbook = openpyxl.load_workbook("a.xlsx")
    workbook["old"].sheet_state = "hidden"
    workbook.save("a.xlsx")
    assert labels_of("a.xlsx") == ["gull"]


@pytest.mark.parametrize(
    ("file", "label", "message"),
    [("a.xlsx", "=A1", "formula without a result"), ("a.xlsx", "#N/A", "error #N/A"), ("a.csv", "#NAME?", "error")],
)
def test_a_formula_that_gave_no_name_is_no_class(file, label, message):
    with pytest.raises(FewShotError, match=f"Line 3 .*{message}"):
        labels_of(label_file(["gull", label], file))


def test_a_formula_gives_the_result_that_was_saved_with_it():
    with zipfile.ZipFile(label_file(["=A1", "=A2"], "unsaved.xlsx")) as source, zipfile.ZipFile("a.xlsx", "w") as saved:
        for name in source.namelist():
            content = re.sub(rb"><f>A1</f><v ?(/>|></v>)", b' t="str"><f>A1</f><v>gull</v>', source.read(name))
            saved.writestr(name, re.sub(rb"><f>A2</f>", b' t="str"><f>A2</f>', content))
    assert labels_of("a.xlsx") == ["gull"]


def test_what_other_programs_add_to_a_label_makes_no_class():
    assert labels_of(label_file(["3.0", "4.0"]), ["3", "4"]) == ["3", "4"]
    with pytest.raises(FewShotError, match=r"Line 3 .* control character"):
        labels_of(label_file(["gull", "\x1b[32mgull"]))


def test_a_damaged_workbook_is_explained():
    Path("a.xlsx").write_text("path,label")
    with pytest.raises(FewShotError, match="no Excel workbook"):
        labels_of("a.xlsx")


def test_answers_in_a_workbook_are_text_and_can_be_corrected():
    names = ["007", "7", "1-2", "=1+1", "'=a", "héron", "tile_x0041_y", "TRUE"]
    file = Path("out.xlsx")
    write_workbook(answers(zip(files(len(names)), names, strict=True)), file, AnswerColumns(1, 0, names))
    workbook = openpyxl.load_workbook(file)
    header, *rows = workbook.active.rows
    assert {(row[1].data_type, row[1].number_format, row[2].value) for row in rows} == {("s", "@", 0.9)}
    for row in rows:
        row[[cell.value for cell in header].index("checked")].value = "x"
    workbook.save(file)
    assert labels_of(file) == names
    assert holds_answers(file)
    assert not holds_answers(label_file(["gull"], "labels.xlsx"))
