// Fetches the page again and again, and changes only what differs. What stays the same is the same
// node, so it keeps its scroll, its focus and its selection. Rows are matched by their ids.
const PAUSE = 500;
const PATIENCE = 3000;
const main = document.querySelector("main");
let heardAt = Date.now();
document.title = "Dask: gpuflow";

function patch(node, fresh) {
  if (node.isEqualNode(fresh)) return;
  if (node.nodeType === Node.TEXT_NODE) return patchWords(node, fresh.data);
  for (const name of node.getAttributeNames()) if (!fresh.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of fresh.attributes) node.setAttribute(name, value);

  const unmatched = [...node.childNodes];
  const pairs = [...fresh.childNodes].map((wanted) => {
    const at = unmatched.findIndex((old) => old.nodeName === wanted.nodeName && old.id === wanted.id);
    return [at < 0 ? wanted : unmatched.splice(at, 1)[0], wanted];
  });
  for (const old of unmatched) old.remove();
  pairs.forEach(([child, wanted], at) => {
    if (node.childNodes[at] !== child) node.insertBefore(child, node.childNodes[at] ?? null);
    patch(child, wanted);
  });
}

function patchWords(node, text) {
  const [old, words] = [node.data, text].map((each) => each.split(/(\s+)/));
  let at = 0;
  words.forEach((word, number) => {
    if (word !== old[number]) node.replaceData(at, old[number]?.length ?? 0, word);
    at += word.length;
  });
  node.deleteData(at, node.length);
}

async function refresh() {
  const [url, askedAt] = [location.href, Date.now()];
  const asked = fetch(url, { signal: AbortSignal.timeout(10 * PATIENCE) });
  const text = await asked.then((reply) => reply.text()).catch(() => "");
  const fresh = new DOMParser().parseFromString(text, "text/html").querySelector("main");
  if (!fresh || url !== location.href || askedAt < heardAt) return;
  const focused = document.activeElement;
  patch(main, fresh);
  if (document.activeElement !== focused) focused.focus({ preventScroll: true }); // its row has moved
  heardAt = askedAt;
  showAge();
}

// It has its own timer, since a request to a frozen scheduler neither succeeds nor fails.
function showAge() {
  const age = Date.now() - heardAt;
  document.getElementById("offline").hidden = age < PATIENCE;
  document.getElementById("age").textContent = Math.round(age / 1000).toLocaleString("en");
}

async function follow() {
  if (!document.hidden) await refresh();
  setTimeout(follow, PAUSE);
}

main.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  history.pushState(null, "", link.href);
  refresh();
});
addEventListener("popstate", refresh);
document.addEventListener("visibilitychange", refresh);
setInterval(showAge, PAUSE);
setTimeout(follow, PAUSE);
