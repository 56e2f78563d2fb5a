// Renders the Markdown that models write. It builds elements and never parses HTML, so markup in the text stays
// text. Images become links, since loading one would tell another host what the model wrote.
import { element } from "./dom.js";

const MAX_DEPTH = 8; // Deeper nesting stays text.

// Spans have a bounded length, so that unclosed marks cost linear time.
const INLINE = new RegExp([
  /\\(?<escaped>[!-/:-@[-`{-~])/,
  /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>.{1,500}?)(?<!`)\k<ticks>(?!`)/,
  /!?\[(?<label>[^[\]\n]{0,300})\]\((?<target>(?:[^\s()]|\([^\s()]{0,100}\)){1,1000})(?: "[^"\n]{0,300}")?\)/,
  /<(?<enclosed>https?:\/\/[^\s<>]{1,1000})>/,
  /\b(?<bare>https?:\/\/[^\s<>()]{0,1000}[^\s<>().,:;!?'"*_`])/,
  /\*\*(?=\S)(?<strong>.{1,500}?)(?<=\S)\*\*(?!\*)/,
  /\*(?=[^\s*])(?<em>(?:[^*\n]|\*\*[^*\n]{1,100}\*\*){1,500})(?<=\S)\*/,
  /(?<![\p{L}\p{N}_])_(?=\S)(?<underlined>[^_\n]{1,500})(?<=\S)_(?![\p{L}\p{N}_])/u,
  /~~(?<del>[^~\n]{1,500})~~/,
].map((pattern) => pattern.source).join("|"), "gu");

const FENCE = /^(\s*)(`{3,}(?!.*`)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6})\s(.*)/;
const RULE = /^ {0,3}(?:(?:- *){3,}|(?:\* *){3,}|(?:_ *){3,})$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})(?:[-*+]|(\d{1,9})[.)]) /;

function filled(tag, children) {
  const made = element(tag, "");
  for (const child of children) made.append(child);
  return made;
}

function link(target, children, source) {
  if (!/^(https?:\/\/|mailto:)/i.test(target)) return source;
  return Object.assign(filled("a", children), { href: target, title: target, target: "_blank", rel: "noopener noreferrer" });
}

function span({ 0: source, groups: g }, depth) {
  if (g.escaped) return g.escaped;
  if (g.code) return element("code", "", g.code);
  if (g.target) return link(g.target, inline(g.label || g.target, depth + 1), source);
  if (g.enclosed ?? g.bare) return link(g.enclosed ?? g.bare, [g.enclosed ?? g.bare], source);
  return filled(g.strong ? "strong" : g.del ? "del" : "em", inline(g.strong ?? g.del ?? g.em ?? g.underlined, depth + 1));
}

function inline(text, depth) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(end, match.index), span(match, depth));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

const indentOf = (line) => line.search(/\S|$/);
const outdent = (line, width) => line.slice(Math.min(width, indentOf(line)));
const cellsOf = (line) => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));

// A cursor over lines. Each reader below takes the lines of one block, or returns a false value and takes none.
class Lines {
  constructor(lines, depth) {
    Object.assign(this, { lines, depth, at: 0 });
  }

  peek(ahead = 0) {
    return this.lines[this.at + ahead];
  }

  take() {
    return this.lines[this.at++];
  }

  takeWhile(test) {
    const start = this.at;
    while (this.at < this.lines.length && test(this.peek())) this.at++;
    return this.lines.slice(start, this.at);
  }
}

function readCode(lines) {
  const [, indent, fence] = FENCE.exec(lines.peek()) ?? [];
  if (!fence) return null;
  lines.take();
  const code = lines.takeWhile((line) => !(line.trim().startsWith(fence) && /^(`+|~+)$/.test(line.trim())));
  lines.take();
  return element("pre", "", element("code", "", code.map((line) => outdent(line, indent.length)).join("\n")));
}

function readHeading(lines) {
  const match = HEADING.exec(lines.peek());
  // The page's own headings take the first two levels.
  return match && lines.take() && filled(`h${Math.min(6, match[1].length + 2)}`, inline(match[2].trim(), 0));
}

const readRule = (lines) => RULE.test(lines.peek()) && lines.take() && element("hr", "");

function readQuote(lines) {
  const quoted = lines.takeWhile((line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
  return quoted.length > 0 && filled("blockquote", blocks(quoted, lines.depth + 1));
}

function readList(lines) {
  const first = ITEM.exec(lines.peek());
  if (!first) return null;
  const list = element(first[2] ? "ol" : "ul", "");
  if (first[2]) list.start = first[2];
  for (let item = first; item && !item[2] === !first[2]; item = ITEM.exec(lines.peek() ?? "")) {
    const start = lines.take().slice(item[0].length);
    const rest = lines.takeWhile((line) => !line.trim() || indentOf(line) >= item[1].length + 2);
    list.append(filled("li", blocks([start, ...rest.map((line) => outdent(line, item[0].length))], lines.depth + 1)));
  }
  return list;
}

const startsTable = (lines) => lines.peek().includes("|") && lines.peek(1)?.includes("|") && cellsOf(lines.peek(1)).every((cell) => /^:?-+:?$/.test(cell));

function readTable(lines) {
  if (!startsTable(lines)) return null;
  const row = (tag, line) => filled("tr", cellsOf(line).map((cell) => filled(tag, inline(cell, 0))));
  const head = row("th", lines.take());
  lines.take();
  return filled("table", [head, ...lines.takeWhile((line) => line.includes("|")).map((line) => row("td", line))]);
}

function readParagraph(lines) {
  const first = lines.take();
  const goesOn = (line) => line.trim() && ![FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line)) && !startsTable(lines);
  return filled("p", inline([first, ...lines.takeWhile(goesOn)].join("\n"), 0));
}

function blocks(texts, depth) {
  if (depth > MAX_DEPTH) return [element("p", "", texts.join("\n"))];
  const lines = new Lines(texts, depth);
  const nodes = [];
  for (lines.takeWhile((line) => !line.trim()); lines.peek() !== undefined; lines.takeWhile((line) => !line.trim()))
    nodes.push(readCode(lines) || readHeading(lines) || readRule(lines) || readQuote(lines) || readList(lines) || readTable(lines) || readParagraph(lines));
  return nodes;
}

export const renderMarkdown = (text) => filled("div", blocks(text.split(/\r?\n/), 0));
