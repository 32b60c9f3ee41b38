// A live page fetches itself again instead of reloading, so that a failure leaves a warning on the screen, and
// never the browser's own error page.
const renewSeconds = Number(document.body.dataset.renewSeconds);
const live = document.getElementById("live");
const stale = document.getElementById("stale");
let renewedAt = Date.now();

function warn(reason) {
  const text = stale.querySelector("span");
  if (text.textContent !== reason) text.textContent = reason;
  stale.hidden = false;
  document.title = "NOT CURRENT: Sottovoce";
}

// Replace only the parts that have changed, and keep open lists open and the keyboard's focus where it is.
function show(fresh) {
  const focused = document.activeElement;
  for (const open of live.querySelectorAll("details[open]")) fresh.querySelector(`#${open.id}`)?.setAttribute("open", "");
  const parts = [...fresh.children];
  if (parts.length !== live.children.length) live.replaceChildren(...parts);
  else parts.forEach((part, index) => part.isEqualNode(live.children[index]) || live.children[index].replaceWith(part));
  if (focused.isConnected) return;
  [...live.querySelectorAll("a, button, summary")].find((one) => one.isEqualNode(focused))?.focus({ preventScroll: true });
}

async function renew() {
  if (Date.now() - renewedAt > 3000 * renewSeconds && stale.hidden) warn("It has not been able to renew itself.");
  try {
    const options = { headers: { "Sottovoce-Renewal": "1" }, signal: AbortSignal.timeout(10000) };
    const response = await fetch(location.href, options);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (response.status >= 500) return warn("The hub is not working. Tell whoever runs it.");
    if (!page.getElementById("live")) {
      live.replaceChildren();
      return warn(response.ok ? "You have been signed out. Reload it, and sign in." : "It is no longer in your wards.");
    }
    show(page.getElementById("live"));
    document.title = page.title;
    stale.hidden = true;
    renewedAt = Date.now();
  } catch {
    warn("The hub cannot be reached. If this lasts, reload the page, and tell whoever runs the hub.");
  }
}

if (renewSeconds) {
  setInterval(renew, 1000 * renewSeconds);
  document.addEventListener("visibilitychange", () => document.hidden || renew());
}

// On a login's form, ticking a ward chooses "Only some wards", and choosing another access clears the ticks.
document.addEventListener("change", ({ target }) => {
  const roles = target.form?.elements.role;
  if (roles && target.name === "ward") roles.value = "some";
  if (target.name === "role" && target.value !== "some") {
    for (const tick of target.form.querySelectorAll("[name=ward]")) tick.checked = false;
  }
});
