"use strict";
// Fetches the page again every second and changes only what differs, so that selections and scrolling stay.

const PAUSE_MS = 1000;
const PATIENCE_MS = 5000;

function update(shown, fresh) {
  if (shown.nodeName !== fresh.nodeName) {
    shown.replaceWith(fresh);
  } else if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.data !== fresh.data) shown.data = fresh.data;
  } else {
    for (const name of shown.getAttributeNames()) {
      if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) {
      if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
    }
    const olds = [...shown.childNodes];
    const news = [...fresh.childNodes];
    news.forEach((child, place) => (place < olds.length ? update(olds[place], child) : shown.append(child)));
    olds.slice(news.length).forEach((child) => child.remove());
  }
}

function useLocalTime(page) {
  for (const time of page.querySelectorAll("time")) time.textContent = new Date(time.dateTime).toLocaleTimeString();
}

async function refresh() {
  if (!document.hidden) {
    try {
      const response = await fetch(location.pathname, { signal: AbortSignal.timeout(PATIENCE_MS) });
      if (!response.ok) throw new Error(response.statusText);
      const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
      useLocalTime(fresh);
      document.title = fresh.title;
      update(document.querySelector("main"), fresh.querySelector("main"));
      document.body.classList.remove("lost");
    } catch {
      document.body.classList.add("lost");
    }
  }
  setTimeout(refresh, PAUSE_MS);
}

useLocalTime(document);
setTimeout(refresh, PAUSE_MS);
