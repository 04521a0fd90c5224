// The URL holds the search, so that Back, reload and links work. An uploaded file is in history.state.
// Ids and texts reach the page only through textContent and attributes.

const PAGE_SIZE = 24;
const MAX_K = 1000;
const SLOW_REQUEST_MS = 1500;

const getElement = (id) => document.getElementById(id);
const buildUrl = (path, parameters) =>
  `${path}?${new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null))}`;

let health;
let pendingRequest;

async function fetchJson(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new Error("The server cannot be reached. Check that it is still running.");
  });
  if (response.ok) return response.json();
  const body = await response.json().catch(() => ({}));
  throw new Error(body.detail ?? `The server answered with status ${response.status}.`);
}

/** Return the search in the URL: `q` is typed text, `like` an item of the gallery `from`, `upload` a file's name. */
function readSearch() {
  const search = Object.fromEntries(new URLSearchParams(location.search));
  search.gallery ??= health.galleries[0].name;
  search.k = Math.min(Math.max(Math.trunc(search.k) || PAGE_SIZE, 1), MAX_K);
  return search;
}

/** Return a view that encodes `modality`. If several do, it is one other than the gallery. */
function selectView(modality, gallery) {
  const views = health.encoders[modality];
  return views.length > 1 ? views.find((view) => view !== gallery) : undefined;
}

function fetchResults({ q, like, from, row, upload, gallery, k }, signal) {
  if (upload !== undefined) {
    const file = history.state?.file;
    if (!file) throw new Error("A link cannot hold an uploaded file. Choose the file again.");
    const isAudio = file.type.startsWith("audio/") || !health.encoders.image.length;
    const modality = isAudio ? "audio" : "image";
    const url = buildUrl(`search/${modality}`, { gallery, k, view: selectView(modality, gallery) });
    return fetchJson(url, { method: "POST", body: file, signal });
  }
  if (!q && like === undefined) return fetchJson(buildUrl("items", { gallery, k }), { signal });
  const query = q ? { text: q, view: selectView("text", gallery) } : { item: like, view: from, row: row && Number(row) };
  const body = JSON.stringify({ ...query, gallery, k });
  return fetchJson("search", { method: "POST", headers: { "Content-Type": "application/json" }, body, signal });
}

const findGallery = (name) => health.galleries.find((gallery) => gallery.name === name);
const buildThumbnailUrl = (gallery, item) => buildUrl("thumbnail", { gallery, item });

function buildCard({ item, text, row, score }, gallery) {
  const card = getElement("card").content.cloneNode(true);
  const [link, image, textElement] = ["a", "img", ".text"].map((selector) => card.querySelector(selector));
  link.href = buildUrl("./", { like: item, from: gallery.name, row, gallery: gallery.name });
  link.title = `More like ${item}`;
  textElement.textContent = text ?? (gallery.has_images ? "" : item);
  card.querySelector(".id").textContent = gallery.has_images || text != null ? item : "";
  card.querySelector(".score").textContent = score?.toFixed(3) ?? "";
  if (gallery.has_images) {
    image.hidden = false;
    image.src = buildThumbnailUrl(gallery.name, item);
    image.onerror = () => {
      image.hidden = true;
      textElement.textContent ||= "No image";
    };
  }
  return card;
}

function showQuery(search) {
  const { q, like, from, upload } = search;
  const { file, label } = history.state ?? {};
  let heading = "Browse";
  if (q) heading = `Results for “${q}”`;
  else if (upload !== undefined) heading = `Results for ${upload}`;
  else if (like !== undefined) heading = label ? `More like “${label}”` : `More like ${like}`;
  getElement("heading").textContent = heading;
  document.title = `${heading} · ${health.name}`;
  getElement("query").value = q ?? "";

  const image = getElement("query-image");
  URL.revokeObjectURL(image.src);
  const hasThumbnail = like !== undefined && findGallery(from)?.has_images;
  image.hidden = !(hasThumbnail || file?.type.startsWith("image/"));
  if (!image.hidden) image.src = hasThumbnail ? buildThumbnailUrl(from, like) : URL.createObjectURL(file);

  const links = health.galleries.map(({ name }) => {
    const link = document.createElement("a");
    link.href = buildUrl("./", { ...search, gallery: name, k: null });
    link.textContent = name;
    if (name === search.gallery) link.setAttribute("aria-current", "true");
    return link;
  });
  getElement("galleries").replaceChildren(...(links.length > 1 ? links : []));
}

function describeResults(results, gallery) {
  if (!results.length) return "Nothing was found.";
  if (results[0].score !== undefined) {
    return `The best ${results.length} of ${gallery.rows.toLocaleString()}. Select one for more like it.`;
  }
  const actions = [
    health.encoders.text.length ? "type a query" : "type an id",
    health.encoders.image.length && "drop a photo",
    health.encoders.audio.length && "drop a recording",
    "select an item for more like it",
  ].filter(Boolean);
  const hint = new Intl.ListFormat("en", { type: "disjunction" }).format(actions);
  return `${results.length} of ${gallery.rows.toLocaleString()}. To search, ${hint}.`;
}

function setUpForm() {
  const { text, image, audio } = health.encoders;
  const uploadTypes = [image.length && "image/*", audio.length && "audio/*"].filter(Boolean);
  getElement("title").textContent = health.name;
  getElement("form").hidden = false;
  const textPlaceholder = text[0] === "word" ? "One word" : "Describe it in words";
  getElement("query").placeholder = text.length ? textPlaceholder : "An item’s id";
  getElement("choose").hidden = !uploadTypes.length;
  getElement("choose").textContent = audio.length ? "File…" : "Photo…";
  getElement("file").accept = uploadTypes.join(",");
}

/** Run the search in the URL and show it. A newer search cancels this one. */
async function showSearch() {
  pendingRequest?.abort();
  const { signal } = (pendingRequest = new AbortController());
  const [list, status] = [getElement("results"), getElement("status")];
  list.setAttribute("aria-busy", "true");
  if (!list.children.length) list.append(...Array.from({ length: 12 }, () => document.createElement("li")));
  getElement("error").hidden = true;
  status.textContent = "Searching…";
  const timer = setTimeout(() => {
    if (!signal.aborted) status.textContent = "Still searching. An encoder takes a few seconds to load, once.";
  }, SLOW_REQUEST_MS);
  try {
    health = await fetchJson("health", { signal });
    setUpForm();
    const search = readSearch();
    showQuery(search);
    const results = await fetchResults(search, signal);
    if (signal.aborted) return;
    const gallery = findGallery(search.gallery);
    list.classList.toggle("texts", !gallery.has_images);
    list.replaceChildren(...results.map((result) => buildCard(result, gallery)));
    status.textContent = describeResults(results, gallery);
    getElement("more").hidden = results.length < search.k || search.k >= Math.min(MAX_K, gallery.rows);
  } catch (error) {
    if (signal.aborted) return;
    list.replaceChildren();
    status.textContent = "";
    getElement("error-message").textContent = error.message;
    getElement("error").hidden = false;
    getElement("more").hidden = true;
  } finally {
    clearTimeout(timer);
    if (!signal.aborted) list.setAttribute("aria-busy", "false");
  }
}

async function navigate(url, state = {}) {
  history.replaceState({ ...history.state, scrollY }, "");
  const isRepeat = new URL(url, location.href).href === location.href && !state.file;
  history[isRepeat ? "replaceState" : "pushState"](state, "", url);
  scrollTo(0, 0);
  await showSearch();
}

async function restoreSearch() {
  await showSearch();
  scrollTo(0, history.state?.scrollY ?? 0);
}

async function searchWithFile(file) {
  if (!file || !health) return;
  // A copy in memory survives a reload even if the file on disk is moved.
  const copy = new Blob([await file.arrayBuffer()], { type: file.type });
  navigate(buildUrl("./", { upload: file.name, gallery: readSearch().gallery }), { file: copy });
}

getElement("form").addEventListener("submit", (event) => {
  event.preventDefault();
  const [value, { gallery }] = [getElement("query").value.trim() || null, readSearch()];
  const query = health.encoders.text.length ? { q: value } : { like: value, from: value && gallery };
  navigate(buildUrl("./", { ...query, gallery }));
});
getElement("choose").addEventListener("click", () => getElement("file").click());
getElement("file").addEventListener("change", async ({ target }) => {
  await searchWithFile(target.files[0]);
  target.value = "";
});
getElement("retry").addEventListener("click", showSearch);
getElement("query-image").addEventListener("error", ({ target }) => (target.hidden = true));
getElement("more").addEventListener("click", async () => {
  const search = readSearch();
  history.replaceState(history.state, "", buildUrl("./", { ...search, k: search.k + PAGE_SIZE }));
  await showSearch();
  getElement("results").querySelectorAll("a")[search.k]?.focus({ preventScroll: true });
});

addEventListener("click", (event) => {
  const link = event.target.closest("main a, #home");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const isGalleryLink = link.parentElement.id === "galleries";
  const state = isGalleryLink ? { ...history.state, scrollY: 0 } : { label: link.querySelector(".text")?.textContent };
  getElement("heading").focus({ preventScroll: true }); // the link is about to be removed
  navigate(link.href, state);
});
addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target !== getElement("query")) {
    event.preventDefault();
    getElement("query").focus();
    getElement("query").select();
  }
});
addEventListener("paste", (event) => searchWithFile(event.clipboardData.files[0]));
addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  getElement("drop").hidden = false;
});
addEventListener("dragleave", (event) => (getElement("drop").hidden ||= !event.relatedTarget));
addEventListener("drop", (event) => {
  getElement("drop").hidden = true;
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  searchWithFile(event.dataTransfer.files[0]);
});
addEventListener("popstate", restoreSearch);

history.scrollRestoration = "manual";
await restoreSearch();
if (!location.search && matchMedia("(hover: hover)").matches) getElement("query").focus();
