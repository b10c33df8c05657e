"""Takes the README's picture of the labelling page, on scikit-learn's digits (Alpaydin and Kaynak, 1998; CC BY 4.0)."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect, sync_playwright
from sklearn.datasets import load_digits

pixels, truth = load_digits(return_X_y=True)
with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    Path(folder, "digits").mkdir()
    for number, row in enumerate(pixels[:600]):
        picture = Image.fromarray((255 - row.reshape(8, 8) * 255 / 16).astype("uint8"))
        picture.resize((256, 256), Image.Resampling.BICUBIC).save(Path(folder, "digits", f"{number:03d}.png"))
    command = [sys.executable, "-m", "fewshot_gp", "label", "digits", "--port", "0", "--encoders", "fast"]
    command += ["--classes", ",".join("0123456789")]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stdout if line.startswith("Open ")).split()[-1]
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1200, "height": 760})
            page.goto(address)
            for _ in range(70):
                expect(page.locator("body")).to_have_attribute("aria-busy", "false", timeout=30_000)
                page.keyboard.press(str(truth[int(Path(page.inner_text("#name")).stem)]))
                page.wait_for_timeout(600)
            page.wait_for_timeout(4000)
            page.screenshot(path=Path(__file__).with_suffix(".png"))
        finally:
            server.terminate()
