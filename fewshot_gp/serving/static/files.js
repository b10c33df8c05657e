// Listing the files that were dropped or chosen, each as its name from the dropped folder on, and its content.

const LITTER = /(^|\/)(\.|__MACOSX\/|thumbs\.db$|desktop\.ini$)/i;
const withoutLitter = (files) => files.filter(({ name }) => !LITTER.test(name));
const promised = (start) => new Promise((resolve, reject) => start(resolve, reject));

export const chosen = (input) => withoutLitter([...input.files].map((file) => ({ name: file.webkitRelativePath || file.name, file })));

export async function dropped(transfer) {
  // The browser empties the transfer after the event, so it is read before the first wait.
  const items = [...transfer.items].filter(({ kind }) => kind === "file").map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  const found = await Promise.all(items.map(([entry, file]) => (entry ? under(entry) : { name: file.name, file })));
  return withoutLitter(found.flat());
}

async function under(entry) {
  if (entry.isFile) return [{ name: entry.fullPath.slice(1), file: await promised(entry.file.bind(entry)) }];
  const reader = entry.createReader();
  const files = [];
  // A reader gives a folder's entries a hundred at a time.
  for (let some; (some = await promised(reader.readEntries.bind(reader))).length; ) {
    files.push(...(await Promise.all(some.map(under))).flat());
  }
  return files;
}
