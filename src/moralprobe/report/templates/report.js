// Progressive enhancement: the theme toggle, the menu, expanding a link's target, and figure tooltips.
// The page is readable without it.
(() => {
  "use strict";
  const queryAll = (selector) => [...document.querySelectorAll(selector)];

  const themeButton = document.getElementById("theme");
  const setDarkTheme = (isDark) => {
    document.documentElement.style.colorScheme = isDark ? "dark" : "light";
    themeButton.ariaPressed = String(isDark);
  };
  setDarkTheme(matchMedia("(prefers-color-scheme: dark)").matches);
  themeButton.onclick = () => setDarkTheme(themeButton.ariaPressed !== "true");

  const menuButton = document.getElementById("menu");
  if (menuButton) menuButton.onclick = () => (menuButton.ariaExpanded = String(menuButton.ariaExpanded !== "true"));

  function revealTarget(hash) {
    const target = document.getElementById(decodeURIComponent(hash.slice(1)));
    if (!target) return;
    for (let element = target.querySelector(":scope > details") ?? target; element; element = element.parentElement) {
      if (element.tagName === "DETAILS") element.open = true;
    }
    target.scrollIntoView();
  }
  addEventListener("click", (event) => {
    const link = event.target.closest("a");
    if (link?.dataset.image !== undefined) link.href = link.closest("figure").querySelector("img").src;
    if (!link?.getAttribute("href").startsWith("#")) return;
    if (menuButton) menuButton.ariaExpanded = "false";
    revealTarget(link.hash);
  });
  addEventListener("hashchange", () => revealTarget(location.hash));
  if (performance.getEntriesByType("navigation")[0]?.type !== "back_forward") revealTarget(location.hash);

  // Store which <details> are open in the history entry, so that Back restores the same layout.
  const detailsElements = queryAll("details");
  history.state?.open?.forEach((isOpen, index) => {
    if (detailsElements[index]) detailsElements[index].open = isOpen;
  });
  const saveOpenState = () =>
    history.replaceState({ ...history.state, open: detailsElements.map((details) => details.open) }, "");
  addEventListener("beforeunload", saveOpenState);

  let collapsedDetails = [];
  addEventListener("beforeprint", () => {
    collapsedDetails = detailsElements.filter((details) => !details.open);
    for (const details of collapsedDetails) details.open = true;
  });
  addEventListener("afterprint", () => collapsedDetails.forEach((details) => (details.open = false)));

  const narrowViewport = matchMedia("(max-width: 640px)");
  for (const plot of queryAll(".plot[data-values]")) {
    const [marker, output] = [plot.querySelector(".marker"), plot.nextElementSibling];
    let values, activeIndex = -1;
    const getPositions = () =>
      (values ??= JSON.parse(plot.dataset.values))[narrowViewport.matches ? "narrow" : "wide"];
    const showTooltip = (index) => {
      if (!getPositions().length) return;
      const [x, y] = getPositions()[(activeIndex = index)];
      Object.assign(marker.style, { display: "block", left: `${100 * x}%`, top: `${100 * y}%` });
      output.textContent = values.texts[index];
    };
    plot.onpointermove = plot.onclick = (event) => {
      const box = plot.getBoundingClientRect();
      const distances = getPositions().map(([x, y]) =>
        Math.hypot(box.left + x * box.width - event.clientX, box.top + y * box.height - event.clientY),
      );
      const selectNearer = (nearest, distance, index) => (distance < distances[nearest] ? index : nearest);
      showTooltip(distances.reduce(selectNearer, 0));
    };
    plot.onkeydown = (event) => {
      const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
      const pointCount = getPositions().length;
      if (step) showTooltip(activeIndex < 0 ? 0 : (activeIndex + step + pointCount) % pointCount);
    };
  }
})();
