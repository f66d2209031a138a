package table

import (
	"fmt"
	"iter"
	"math/bits"

	"github.com/tutti/tutti/internal/buffer"
)

// A record is words: the two halves of an id, a stamp, and then data.
type record []uint32

const (
	stampAt = 2
	dataAt  = 3
)

func (r record) id() uint64 { return uint64(r[0]) | uint64(r[1])<<32 }

func (r record) data() []float32 { return buffer.As[float32](buffer.Raw(r[dataAt:])) }

const (
	chunkWords = 8 << 20 // at most; what is left at the end of 16 MiB for small pages is negligible
	minSlots   = 1 << 10
	maxRecords = 1 << 31
	stretch    = 128 // ids that are looked up together; on an EPYC, 64 and 256 are a twentieth slower
	lineWords  = 16
)

// records maps ids to records of one length. They lie without gaps in chunks that never move, in the order
// of their making, and a hash table with linear probing leads to them.
//
// A slot is 0 if it is empty. Otherwise the bits that it takes to number the slots hold a record's number
// plus 1, and the others hold part of its hash, so that a search rarely reads a record in vain.
type records struct {
	words    int // of one record
	shift    int // a chunk has 1<<shift records
	count    int
	room     int // records that there is memory for
	promised int // records for which there must stay room
	chunks   [][]uint32
	slots    []uint32
	frozen   *frozen // while there is a snapshot
	fetched  uint32  // keeps the compiler from dropping reads that only fill the cache
}

func newRecords(data int) records {
	words := dataAt + data
	return records{words: words, shift: bits.Len(uint(max(chunkWords/words, 1))) - 1}
}

// Mix scatters the bits of x. It is SplitMix64's last stage, and rows' first values depend on it.
func Mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xBF58476D1CE4E5B9
	x = (x ^ x>>27) * 0x94D049BB133111EB
	return x ^ x>>31
}

func (s *records) at(i int) record {
	shift := s.shift & 63 // which spares the compiler two checks
	from := i & (1<<shift - 1) * s.words
	return s.chunks[i>>shift][from : from+s.words]
}

// probe goes on from a slot to the first that is empty or may be for hash. It returns that slot's place, and
// the number of its record or -1.
func (s *records) probe(hash uint64, at uint32) (place uint32, record int) {
	for slots, mask := s.slots, uint32(len(s.slots)-1); ; at++ {
		if slot := slots[at&mask]; slot == 0 || (slot^uint32(hash>>32))&^mask == 0 {
			return at, int(slot&mask) - 1
		}
	}
}

// find returns id's record, or nil.
func (s *records) find(id uint64) record {
	if i := s.place(id); i >= 0 {
		return s.at(i)
	}
	return nil
}

// place returns the number of id's record, or -1.
func (s *records) place(id uint64) int {
	if s.count == 0 {
		return -1
	}
	hash := Mix(id)
	at, i := s.probe(hash, uint32(hash))
	for i >= 0 && s.at(i).id() != id {
		at, i = s.probe(hash, at+1)
	}
	return i
}

// each yields the place of each of ids and its record, or nil. Records may be added meanwhile.
func (s *records) each(ids []uint64) iter.Seq2[int, record] {
	return func(yield func(int, record) bool) {
		var likely [stretch]record
		for n, id := range ids {
			if uint(n)%stretch == 0 {
				s.guess(&likely, ids[n:])
			}
			r := likely[uint(n)%stretch]
			if r == nil || r.id() != id {
				r = s.find(id)
			}
			if !yield(n, r) {
				return
			}
		}
	}
}

// guess finds the records that the first of ids most likely have, and brings them to the cache.
//
// An id costs two misses of the cache, and of the TLB: its slot, and then its record. Those of many ids overlap only if a
// tight loop reads them. Prefetches would not do, since a busy EPYC drops them.
func (s *records) guess(likely *[stretch]record, ids []uint64) {
	if clear(likely[:]); s.count == 0 {
		return
	}
	var hashes [stretch]uint64
	var numbers [stretch]int
	ids = ids[:min(len(ids), stretch)]
	for n, id := range ids {
		hashes[n] = Mix(id)
	}
	s.fetchSlots(hashes[:len(ids)])
	for n, hash := range hashes[:len(ids)] {
		_, numbers[n] = s.probe(hash, uint32(hash))
	}
	for n, i := range numbers[:len(ids)] {
		if i >= 0 {
			likely[n] = s.at(i)
		}
	}
	var sum uint32
	second, third := min(s.words-1, lineWords), min(s.words-1, 2*lineWords)
	for _, r := range likely {
		if r != nil {
			sum += r[0] + r[second] + r[third]
		}
	}
	s.fetched = sum
}

func (s *records) fetchSlots(hashes []uint64) {
	var sum uint32
	slots := s.slots
	for _, hash := range hashes {
		sum += slots[int(hash)&(len(slots)-1)]
	}
	s.fetched = sum
}

// add makes a record for an id that has none. Its data is undefined.
func (s *records) add(id uint64) (record, error) {
	if s.count >= s.room {
		if err := s.reserve(1); err != nil {
			return nil, err
		}
	}
	r := s.at(s.count)
	r[0], r[1] = uint32(id), uint32(id>>32)
	s.index(Mix(id), s.count)
	s.count++
	return r, nil
}

func (s *records) index(hash uint64, i int) {
	at, mask := uint32(hash), uint32(len(s.slots)-1)
	for s.slots[at&mask] != 0 {
		at++
	}
	s.slots[at&mask] = uint32(hash>>32)&^mask | uint32(i+1)
}

func (s *records) reindex() {
	var hashes [stretch]uint64
	for from := 0; from < s.count; from += stretch {
		some := hashes[:min(stretch, s.count-from)]
		for n := range some {
			some[n] = Mix(s.at(from + n).id())
		}
		s.fetchSlots(some)
		for n, hash := range some {
			s.index(hash, from+n)
		}
	}
}

// slotsFor returns how many slots there are once there is room for more records. Two thirds may be in use.
func (s *records) slotsFor(more int) int {
	n := s.count + more
	if n == 0 {
		return len(s.slots)
	}
	return max(len(s.slots), minSlots, 1<<bits.Len(uint(n+n/2)))
}

// bytes returns the memory that is in use once there are more records.
func (s *records) bytes(more int) int { return 4 * ((s.count+more)*s.words + s.slotsFor(more)) }

// reserve makes room for more records.
func (s *records) reserve(more int) error {
	if s.count+more > maxRecords {
		return fmt.Errorf("%w: a server holds up to %d rows of one table; use more servers", ErrFull, maxRecords)
	}
	chunks, slots := (s.count+more+1<<s.shift-1)>>s.shift, s.slotsFor(more)
	growth := 4 * max(chunks-len(s.chunks), 0) * s.words << s.shift
	if slots > len(s.slots) {
		growth += 4 * slots
	}
	if err := CheckRoom(growth); err != nil {
		return err
	}
	for len(s.chunks) < chunks {
		chunk, err := allocate(s.words<<s.shift, len(s.chunks) == 0)
		if err != nil {
			return err
		}
		s.chunks = append(s.chunks, chunk)
	}
	if slots > len(s.slots) {
		larger, err := allocate(slots, false)
		if err != nil {
			return err
		}
		release(s.slots)
		s.slots = larger
		s.reindex()
	}
	s.measure()
	return nil
}

func (s *records) measure() { s.room = min(len(s.chunks)<<s.shift, (len(s.slots)-1)*2/3, maxRecords) }

// remove removes the records that expired picks, and renumbers the others.
func (s *records) remove(expired func(record) bool) {
	before := s.count
	for i := s.count - 1; i >= 0; i-- {
		if r := s.at(i); expired(r) {
			s.count--
			s.preserveAt(i)
			s.preserveAt(s.count)
			copy(r, s.at(s.count))
		}
	}
	if s.count == before {
		return
	}
	for len(s.chunks) > (s.count+s.promised)>>s.shift+1 {
		release(s.chunks[len(s.chunks)-1])
		s.chunks = s.chunks[:len(s.chunks)-1]
	}
	clear(s.slots)
	s.reindex()
	s.measure()
}

func (s *records) free() {
	for _, chunk := range s.chunks {
		release(chunk)
	}
	release(s.slots)
	s.count, s.room, s.chunks, s.slots = 0, 0, nil, nil
}
