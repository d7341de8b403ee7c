// The REST API. Paths are relative, so that the page also works under a proxy's prefix.

export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (value) => (value ? sessionStorage.setItem("token", value) : sessionStorage.removeItem("token")),
};

// A problem document. The status is 0 when the server did not answer.
export class Failure extends Error {
  constructor({ status, detail, line, column }) {
    super(detail);
    Object.assign(this, { status, line, column });
  }
}

const unreachable = () => new Failure({ status: 0, detail: "The server is not answering." });

export function query(fields) {
  const given = Object.entries(fields).filter(([, value]) => value != null);
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export async function request(path, signal, body) {
  const headers = token.get() ? { Authorization: `Bearer ${token.get()}` } : {};
  const posted = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(`v1/${path}`, { signal, headers, ...posted }).catch(() => {
    throw signal.aborted ? signal.reason : unreachable();
  });
  if (response.ok) return response;
  const { status } = response;
  const failure = new Failure(
    await response.json().catch(() => ({ status, detail: `The server answered ${status}.` })),
  );
  if (status === 401 && !signal.aborted) dispatchEvent(new Event("unauthorized"));
  throw failure;
}

export const ask = async (path, signal, body) => (await request(path, signal, body)).json();

export function pause(seconds, signal) {
  return new Promise((resolve, reject) => {
    setTimeout(() => (signal.aborted ? reject(signal.reason) : resolve()), seconds * 1000);
  });
}

// Repeats a step until it gives true, riding out the server's restarts.
export async function persist(step, seconds, signal) {
  const banner = document.getElementById("outage");
  for (; ; await pause(seconds, signal)) {
    try {
      if (await step(() => (banner.hidden = true))) return;
    } catch (error) {
      if (![0, 502, 503, 504].includes(error.status)) throw error;
      banner.textContent = `${error.message} Trying again…`;
      banner.hidden = false;
    }
  }
}

export function poll(path, signal, show) {
  const step = async (answered) => {
    show(await ask(path, signal));
    answered();
    while (document.hidden) await pause(1, signal);
  };
  return persist(step, 2, signal);
}

export const isActive = ({ status }) => status === "queued" || status === "running";

// Shows the job now and after each change, until it is done. EventSource cannot send a token.
export function follow(path, signal, show) {
  const step = async (answered) => {
    const reader = (await request(`${path}/events`, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
    answered();
    for (let pending = ""; ;) {
      const { value, done } = await reader.read().catch(() => ({ done: true }));
      if (done) return false;
      const lines = (pending + value).split("\n");
      pending = lines.pop();
      const newest = lines.findLast((line) => line.startsWith("data:"));
      if (!newest) continue;
      const job = JSON.parse(newest.slice("data:".length));
      await show(job);
      if (!isActive(job)) return true;
    }
  };
  return persist(step, 1, signal);
}
