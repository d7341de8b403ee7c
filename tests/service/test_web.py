"""The page in Chromium, against a server that needs tokens. The worker makes up its trials."""

import re
import shutil
import threading
from dataclasses import replace

import pytest
from installation import Installation, module_of, row_sum
from standin import StandInEngine

from loomtune.service.models import JobRequest
from loomtune.service.store import tokens

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "<img src=x onerror=alert(1)></pre><b id=injected>"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="no Chromium")


class Troubled(StandInEngine):
    """Every second trial fails, and it pauses before its second round until it is told to go on."""

    def __init__(self):
        super().__init__(model=f"Card {MARKUP}")
        self.go_on = threading.Event()
        self.before_round = lambda search, _: search.history and self.go_on.wait(30)

    def search(self, *arguments, **options):
        search = super().search(*arguments, **options)
        made, finished = search._trial, search.finish

        def trial(factor):
            wrong = {"status": "wrong", "latency_us": None, "reason": f"{factor} {MARKUP}"}
            return made(factor) if factor % 2 else replace(made(factor), **wrong)

        def finish(cancelled):
            del search.history[1::2]
            return finished(cancelled)

        search._trial, search.finish = trial, finish
        return search


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture(scope="module")
def url(migrated_url):
    with Installation(migrated_url, require_tokens=1) as installation:
        yield installation.start("serve", "--port", 0, "--no-worker").url


@pytest.fixture
def page(browser, url, service):
    """It must ask nothing of any other server, throw nothing, and break no rule of its policy."""
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Failed to load resource" in message.text or faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page.goto(url)
        yield page
        assert not faults


def sign_in(page, service, *scopes):
    secret = tokens.create(service.database, tokens.Grant(name="web", scopes=list(scopes or ("read", "submit"))))
    page.get_by_label("Token").fill(f" {secret} ")
    page.keyboard.press("Enter")


def submit(page, module):
    page.get_by_label("Module").fill(module)
    page.get_by_label("Target").select_option("cpu")
    page.get_by_role("button", name="Tune").click()


def assert_shown_as_text(place):
    expect(place).to_contain_text(MARKUP)
    assert place.page.locator("main img, #injected").count() == 0


def test_tokens_guard_the_page_as_they_guard_the_api(page, service):
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("unknown or revoked")
    sign_in(page, service, "read")
    submit(page, row_sum())
    expect(page.get_by_role("alert")).to_contain_text("lacks the submit scope")
    page.reload()
    expect(page.get_by_label("Module")).to_have_value(row_sum())
    page.get_by_role("button", name="Forget token").click()
    expect(page.get_by_label("Token")).to_be_visible()


def test_a_refusal_shows_its_line_and_a_waiting_job_can_be_cancelled(page, service):
    sign_in(page, service)
    submit(page, row_sum().replace("A[vi, vk]", f"Z[vi, vk]  # {MARKUP}"))
    expect(page.get_by_role("alert")).to_contain_text("Line 10: Z is not defined")
    assert_shown_as_text(page.get_by_role("alert"))
    assert page.get_by_label("Module").evaluate("editor => editor.value[editor.selectionStart]") == "Z"
    page.get_by_role("button", name="Use an example").click()
    page.keyboard.press("Control+Enter")
    expect(page.locator(".notice")).to_contain_text("no live worker")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator(".heading .badge")).to_have_text("cancelled")


def test_a_dropped_file_replaces_the_module_only_if_it_is_text(page, service):
    sign_in(page, service)
    (editor := page.get_by_label("Module")).fill("mine")

    def drop(name, text):
        make = "([name, text]) => { const d = new DataTransfer(); d.items.add(new File([text], name)); return d; }"
        editor.dispatch_event("drop", {"dataTransfer": page.evaluate_handle(make, [name, text])})

    drop(MARKUP, "PK\0\0")
    assert_shown_as_text(page.get_by_role("alert"))
    expect(editor).to_have_value("mine")
    drop("sum.py", row_sum())
    expect(editor).to_have_value(row_sum())
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_search_is_shown_live_with_its_winner_and_failures_and_markup_stays_text(page, service, start_worker):
    start_worker(engine := Troubled())
    sign_in(page, service)
    submit(page, row_sum(block=MARKUP))
    expect(page.locator(".figures")).to_contain_text("Best so far100 µs")
    expect(page.locator(".dots.series0")).to_have_attribute("d", re.compile("^M[^M]*$"))
    engine.go_on.set()
    expect(page.locator(".figures")).to_contain_text(re.compile(r"Latency33.3 µs.*device's limit\d+%"))
    expect(page.locator(".dots.series0")).to_have_attribute("d", re.compile("^(M[^M]*){2}$"))
    assert_shown_as_text(page.locator(".figures"))

    for tab, part in (("Trace", "sch.split"), ("Source", "void"), ("Scheduled IR", "T.grid(3, 3, 64)")):
        page.get_by_role("tab", name=tab).click()
        expect(page.locator("pre")).to_contain_text(part)
    assert_shown_as_text(page.locator("pre"))
    with page.expect_download() as download:
        page.get_by_role("button", name="Python").click()
    assert download.value.suggested_filename == "main_tuned.py" and "main = " in download.value.path().read_text()

    (cause,) = page.locator(".card", has_text="Why trials failed").locator("tbody tr").all()
    expect(cause).to_contain_text("2wrong")
    assert_shown_as_text(cause)
    cause.get_by_role("button").click()
    assert_shown_as_text(page.get_by_role("dialog"))
    page.keyboard.press("Escape")

    for name in ("Jobs", "Workers", "Workloads"):
        page.get_by_role("link", name=name).click()
        expect(page.get_by_role("heading", name=name)).to_be_visible()
        assert_shown_as_text(page.locator("table"))
    expect(page.locator("table")).to_contain_text("float32[8, 64], float32[8]")
    page.get_by_role("link", name="33.3 µs").click()
    assert_shown_as_text(page.locator("pre"))


def test_each_function_and_size_has_its_own_view_even_after_an_outage(page, url, service, start_worker):
    start_worker()
    module = module_of(row_sum(name="fixed"), row_sum("n", name="flexible"))
    job = service.job(service.submit(JobRequest(module=module, target="cpu", shape={"n": [8, 100]})).id, 60)
    sign_in(page, service)
    expect(page.get_by_role("link", name="fixed, flexible")).to_be_visible()
    page.route("**/v1/**", lambda route: route.abort())
    page.goto(f"{url}/#/jobs/{job.id}")
    expect(page.get_by_role("status")).to_contain_text("not answering")
    page.unroute("**/v1/**")
    page.get_by_role("tab", name="flexible").click()
    expect(page.get_by_role("status")).to_be_hidden()
    page.get_by_role("tab", name="n=100").click()
    expect(page.locator(".figures")).to_contain_text("n=100")
    expect(page.locator(".card", has_text="Fastest trials").locator("tbody tr")).to_have_count(4)


def test_swagger_ui_comes_from_this_server_and_can_call_it(page, url):
    page.goto(f"{url}/docs")
    expect(page.get_by_role("heading", name="Loomtune")).to_be_visible()
    page.get_by_text("/healthz").click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text('"status": "ok"')
