// @ndn/psync imports this package, which is not on npm, but only its partial sync calls it.
export class BloomFilter {
  static create() {
    throw new Error("this peer speaks only full sync, which has no Bloom filter");
  }
}
