"""The page as a browser lays it out."""

import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright
from safetensors.numpy import load_file

import singa_py
from singa_py.report.page import write_report
from tests.report.samples import CLASSES, LAYER, MARKUP, copy_run, job_for, read_lines
from tests.training.harness import write_job

PHONE, DESKTOP = 360, 1200
# Whatever reaches past the screen, except within a table that scrolls by itself.
OVERFLOWING = """() => [...document.body.querySelectorAll('*')].filter(element => {
    const box = element.getBoundingClientRect();
    return !element.closest('.scrolls > *') && (box.left < 0 || box.right > innerWidth);
}).map(element => element.outerHTML.slice(0, 100))"""


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if chromium is None:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        # Playwright itself turns off background networking, updates and the sandbox.
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def show(browser, tmp_path):
    """Opens the report of some runs, and checks what must hold of every page."""
    page, file = browser.new_page(), tmp_path / "report.html"
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))

    def show(*runs):
        write_report(runs, file)
        page.goto(file.as_uri())
        page.locator("#job summary").click()
        for width in (PHONE, DESKTOP):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(OVERFLOWING) == []
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            for box in boxes(page, ".plot > svg"):
                assert box["width"] > 200 and box["height"] > 150
        assert page.locator("script, img").count() == 0
        assert set(requests) == {file.as_uri()} and complaints == []
        return page

    yield show
    page.close()


def boxes(within, selector):
    return within.locator(selector).evaluate_all(
        "all => all.map(element => element.getBoundingClientRect().toJSON())"
    )


def table(page, selector):
    return page.locator(f"{selector} tbody tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.innerText))"
    )


def chart(page, title):
    return page.locator("figure", has=page.locator("figcaption", has_text=re.compile(f"^{title}")))


def read_off(figure, path):
    """The least and greatest y of a path, as a reader gets them from the ticks of a linear axis."""
    ticks = [float(text) for text in figure.locator("text.y").all_text_contents()]
    heights = [box["y"] + box["height"] / 2 for box in boxes(figure, "text.y")]
    slope, intercept = np.polyfit(heights, ticks, 1)
    [box] = boxes(figure, path)
    return slope * box["bottom"] + intercept, slope * box["top"] + intercept


def forward(run, x):
    weights = load_file(run / "model.safetensors")
    scaling = json.loads((run / "result.json").read_text())["normalize"]
    x = (x - scaling["shift"]) / scaling["scale"]
    hidden = np.maximum(x @ weights[f"{LAYER}.weight"].T + weights[f"{LAYER}.bias"], 0)
    return hidden @ weights["3.weight"].T + weights["3.bias"]


def test_a_classifier(show, classifier):
    page = show(classifier)
    assert page.locator("h1").inner_text() == "<b>a&b"
    accuracy = json.loads((classifier / "result.json").read_text())["test"]["accuracy"]
    assert dict(table(page, "#results"))["test accuracy"] == f"{accuracy:.4f}"
    assert table(page, "#model")[1][:4] == [LAYER, "linear", "(8,)", "24"]

    titles = page.locator("#curves figcaption").all_inner_texts()
    assert titles == ["loss", "accuracy", "learning rate", "gradient norm"]
    losses = [line["loss"] for line in read_lines(classifier)]
    drawn = read_off(chart(page, "loss"), "path.train")
    assert drawn == pytest.approx((min(losses), max(losses)), abs=0.02)

    files = list(classifier.parent.glob("test/*/*.png"))
    predicted = forward(classifier, np.vstack([Image.open(file) for file in files])).argmax(1)
    counts = Counter((f.parent.name, CLASSES[k]) for f, k in zip(files, predicted, strict=True))
    expected = [[true, *(str(counts[true, other]) for other in CLASSES)] for true in CLASSES]
    assert [row[:-1] for row in table(page, ".matrix")] == expected


def test_a_table_whose_cells_look_like_markup(show, tabular):
    page = show(tabular)
    result, results = json.loads((tabular / "result.json").read_text()), table(page, "#results")
    assert ["test loss of guessing", f"{result['baseline']['test']['loss']:.4f}"] in results
    losses = [line["validation"]["loss"] for line in read_lines(tabular) if "validation" in line]
    figure, guessed = chart(page, "loss"), result["baseline"]["validation"]["loss"]
    drawn = read_off(figure, "path.validation:not(.dots)")
    assert len(losses) == 12 and drawn == pytest.approx((min(losses), max(losses)), abs=0.02)
    assert read_off(figure, "path.guide") == pytest.approx((guessed, guessed), abs=0.02)
    assert figure.locator("line.kept").count() == 1
    assert table(page, "#importance")[0][0] == "<i>size"
    assert [row[4].startswith(MARKUP) for row in table(page, "#mistakes")] == [True] * 10
    assert sum(int(row[2]) for row in table(page, "#calibration")) == 500


def test_a_regressor_and_its_workers(show, regressor):
    page = show(regressor)
    x, y = (np.load(regressor.parent / f"test-{name}.npy") for name in "xy")
    residuals = y - forward(regressor, x)
    drawn = read_off(chart(page, "residual"), "path.cloud")
    assert drawn == pytest.approx((residuals.min(), residuals.max()), abs=0.05)

    workers, lines = page.locator(".worker small").all_inner_texts(), read_lines(regressor)
    grains = np.sum([line["grains"] for line in lines], axis=0)
    shown = [f"{count} grains" if count else "stood by" for count in grains]
    assert [text.rpartition(", ")[2] for text in workers] == shown and sum(grains) >= 120
    for phase in ("compute", "waiting"):
        mean = np.mean([own[phase] for own in lines[3]["worker_seconds"]])
        assert mean == pytest.approx(lines[3]["seconds"][phase], abs=2e-6)


def test_each_worker_has_its_own_bar_for_each_size_of_a_run(show, regressor, tmp_path):
    def line(step, *workers):
        seconds = {"wall": 4.0, "compute": 1.0}
        return {"step": step, "grains": [1] * len(workers), "seconds": seconds} | {
            "worker_seconds": [{"compute": a, "waiting": b} for a, b in workers]
        }

    lines = [line(1, (3, 1), (1, 1)), line(2, (3, 1), (1, 3)), line(3, (4, 0))]
    lines.append(line(4, (0, 0), (0, 0)) | {"worker_seconds": []})
    page = show(copy_run(regressor, tmp_path / "resized", lines))
    full = boxes(page, ".bar")[0]["width"]
    for phase, shares in (("compute", [0.75, 0.25, 1, 1]), ("waiting", [0.25, 0.5, 0, 0])):
        widths = [box["width"] / full for box in boxes(page, f".bar .{phase}")]
        assert widths == pytest.approx(shares, abs=0.01)
    names = page.locator(".worker span").all_inner_texts()
    assert names == ["worker 0", "worker 1", "worker 0", "mean of 2"]
    assert dict(table(page, "#results"))["workers"] == "2, then 1, then 2"


def test_runs_side_by_side(show, classifier, regressor, tmp_path):
    other = copy_run(classifier, tmp_path / ("long" * 30))
    job = other / "job.toml"
    job.write_text(job.read_text().replace("lr = 0.05", "lr = 0.5"))
    page = show(classifier, other)
    assert table(page, "#differences") == [["updater.lr", "0.05", "0.5"]]

    page = show(classifier, other, regressor)
    curves = chart(page, "loss").locator("path.train")
    assert len(set(curves.evaluate_all("all => all.map(x => getComputedStyle(x).stroke)"))) == 3
    results = {heading: cells for heading, *cells in table(page, "#results")}
    assert results["test examples"] == ["90", "90", "200"]
    assert results["test rmse"][:2] == ["\N{EN DASH}"] * 2


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_stands_out_from_its_background(show, classifier, scheme):
    page = show(classifier)
    page.emulate_media(color_scheme=scheme)

    def brightness(selector, property):
        script = f"element => getComputedStyle(element).{property}"
        channels = re.findall(r"\d+", page.locator(selector).first.evaluate(script))
        return np.mean([int(channel) for channel in channels]) / 255

    paper = brightness("body", "backgroundColor")
    assert (paper > 0.5) == (scheme == "light")
    assert abs(brightness("h1", "color") - paper) > 0.7
    assert abs(brightness("svg text", "fill") - paper) > 0.5


@pytest.mark.parametrize("count", [0, 1, 20_000])
def test_an_unfinished_run_of_any_length(show, classifier, tmp_path, count):
    first = read_lines(classifier)[0]
    lines = [first | {"step": step + 1, "loss": 1 + step % 10} for step in range(count)]
    run = copy_run(classifier, tmp_path / "unfinished", lines)
    for name in ("result.json", "model.safetensors"):
        (run / name).unlink()
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9')
    page = show(run)
    assert dict(table(page, "#results"))["steps"] == f"{count:,}, unfinished"
    assert "damaged" not in page.inner_text("body")
    assert "not finished" in page.inner_text("#predictions")
    assert table(page, "#model")[1][0] == LAYER
    assert page.locator("#curves figure").count() == (4 if count else 0)
    assert page.locator("#curves path.dots").count() == (4 if count == 1 else 0)
    assert (tmp_path / "report.html").stat().st_size < 100_000


def test_a_run_whose_data_is_gone(show, classifier, tmp_path):
    run = copy_run(classifier, tmp_path / "moved")
    job = run / "job.toml"
    job.write_text(job.read_text().replace(str(classifier.parent), str(tmp_path / "<img>")))
    page = show(run)
    assert "<img>" in page.inner_text("#predictions .note")
    assert "test accuracy of guessing" in page.inner_text("#results")
    for section in ("calibration", "importance", "mistakes"):
        assert "Left out" in page.inner_text(f"#{section} .note")
    assert table(page, "#model")[1][0] == LAYER
    assert page.locator("#curves figure").count() == 4


@pytest.mark.parametrize("classes", [2, 1000])
def test_the_matrix_suits_the_number_of_classes(show, tmp_path, classes):
    x, y = np.random.default_rng(2).normal(size=(2000, 2)), np.arange(2000) % classes
    job = write_job(tmp_path, job_for(classes, "cross_entropy"), train=(x, y), test=(x, y))
    singa_py.train(job, tmp_path / "run", threads=1)
    page = show(tmp_path / "run")
    rows = table(page, ".matrix")
    assert len(rows) == min(classes, 10)
    for row in rows:
        assert sum(int(cell.replace(",", "")) for cell in row[1:-1]) == 2000 // classes
    assert len(table(page, ".mistakes")) == (10 if classes == 1000 else 0)
