"""The app in Chromium."""

import http.client
import io
import re
import zipfile
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    chart_points,
    choose_model,
    click,
    drop_file,
    new_project,
    open_page,
    project_page,
    reload,
    running_app,
    set_advanced,
    type_in,
    wait_for_points,
)
from tests.support.commands import write_jsonl
from tests.support.slow_tier import CHAT, EXPORT, PLANNER, PRODUCT, READERS, TRAINER
from tests.support.waiting import has_ended, wait_until


def test_train_stop_and_download(chat_model, tmp_path, gate):
    gate.close_after_update(3)
    data = write_jsonl(
        tmp_path / "mine.jsonl", [{"question": f"Where is {n}?", "answer": "the sea"} for n in range(20)]
    )
    with running_app() as (address, app), open_page(address) as page:
        expect(page.locator("#computer")).to_contain_text("Ready to train on")
        new_project(page, "Mine")
        drop_file(page, data)
        expect(page.locator("#data")).to_contain_text("20 of 20 rows are used")

        click(page, "Next: choose a model")
        choose_model(page, chat_model)
        type_in(page.get_by_label("Memory limit"), "0.1")
        expect(page.locator("#estimate")).to_contain_text("Does not fit")
        expect(page.get_by_role("button", name="Use a memory limit of")).to_be_visible()
        type_in(page.get_by_label("Memory limit"), "")
        expect(page.locator("#estimate")).to_contain_text("All 3 of the model's blocks stay in memory")
        expect(page.locator("#memory-chart .bars .point").first).to_be_visible()

        click(page, "Next: train")
        set_advanced(page, steps=100000)
        page.get_by_role("button", name="Start training").dblclick()
        wait_for_points(page, 3)
        reload(page)
        wait_for_points(page, 3)
        gate.close_after_update(13)
        wait_for_points(page, 13)
        page.get_by_role("button", name="Stop and keep").click()
        expect(page.locator("#status")).to_contain_text("Stopped after")
        with page.expect_download() as download:
            page.get_by_role("button", name="Download the adapter").click()
        archive = zipfile.ZipFile(io.BytesIO(Path(download.value.path()).read_bytes()))
        tokenizer = ["chat_template.jinja", "tokenizer.json", "tokenizer_config.json"]
        assert sorted(archive.namelist()) == [
            "README.md",
            "adapter_config.json",
            "adapter_model.safetensors",
            *tokenizer,
        ]

        expect(page.locator("#score-examples")).to_contain_text("Where is")
        expect(page.locator("#scoring")).to_be_hidden()
        page.get_by_role("button", name="Next: try it").click()
        expect(page.locator("#try-status")).to_contain_text("Chat with your tuned model")
        expect(page.locator("#chat button").first).to_have_text(re.compile(r"^Where is \d+\?$"))

        assert len(list((tmp_path / "home" / "runs").iterdir())) == 1
        process = psutil.Process(app.pid)
        assert process.children() == []
        if hasattr(process, "memory_maps"):
            assert not [mapping.path for mapping in process.memory_maps() if "libtorch" in mapping.path]


def test_only_its_own_page_is_served(tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "private.txt").write_text("private")
    with running_app() as (address, app):
        own = urlsplit(address).netloc

        def status(path="/config", method="GET", **headers):
            connection = http.client.HTTPConnection(own)
            connection.request(method, path, headers=headers)
            return connection.getresponse().status

        assert [status(), status(Origin=f"http://{own}"), status(Host=own.replace("127.0.0.1", "localhost"))] == [
            200
        ] * 3
        for foreign in ("evil.example", "127.0.0.1.evil.example", "localhost@evil.example"):
            assert status(Host=foreign) == 403
        for foreign in ("http://evil.example", "null", "http://127.0.0.1:1"):
            assert status("/gradio_api/queue/join", "POST", Origin=foreign) == 403
        assert status(f"/gradio_api/file={tmp_path / 'home' / 'private.txt'}") == 403
        sockets = psutil.Process(app.pid).net_connections()
        assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}


@pytest.mark.slow(inputs=PRODUCT, ignores=TRAINER + PLANNER + READERS + CHAT + EXPORT)
def test_a_run_outlives_the_app_a_pause_and_its_worker(chat_model, gate):
    gate.close_after_update(3)
    query = project_page("train", chat_model, steps=5000)
    with running_app(stop_runs=False) as (address, app), open_page(address + query) as page:
        page.get_by_role("button", name="Start training").click()
        wait_for_points(page, 3)
        [worker], seen = psutil.Process(app.pid).children(), chart_points(page)

    gate.close_after_update(13)
    with running_app() as (address, app), open_page(address) as page:
        wait_for_points(page, 13)
        assert chart_points(page)[: len(seen)] == seen
        box = page.locator("#loss-chart .nsewdrag").bounding_box()
        page.mouse.move(box["x"] + 20, box["y"] + 20)
        page.mouse.down()
        page.mouse.move(box["x"] + 300, box["y"] + 120, steps=4)
        page.mouse.up()
        zoom = "document.querySelector('#loss-chart .plot')._fullLayout.xaxis.range"
        page.wait_for_function(f"{zoom}[1] < 2500")
        zoomed = page.evaluate(zoom)
        gate.close_after_update(23)
        wait_for_points(page, 23)
        assert page.evaluate(zoom) == zoomed

        page.get_by_role("button", name="Pause").click()
        expect(page.locator("#status")).to_contain_text("Paused after")
        wait_until(lambda: has_ended(worker), "the paused worker to end")
        seen = chart_points(page)
        gate.close_after_update(len(seen) + 3)
        page.get_by_role("button", name="Resume").click()
        wait_for_points(page, len(seen) + 3)
        assert chart_points(page)[: len(seen)] == seen

        psutil.Process(app.pid).children()[0].kill()
        expect(page.locator("#status")).to_contain_text("Training was interrupted")
        gate.close_after_update(len(seen) + 6)
        page.get_by_role("button", name="Resume").click()
        expect(page.locator("#status")).to_contain_text("Training: update")
        expect(page.locator("#strip i.resident")).to_have_count(3)
        expect(page.locator("#strip i.working")).to_have_count(1)
