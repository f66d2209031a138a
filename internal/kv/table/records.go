package table

import (
	"fmt"
	"math/bits"
	"slices"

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
	overlap    = 128 // ids whose cache misses are taken together; their lines fit the first-level cache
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
	promised int // records for which there must stay room
	chunks   [][]uint32
	slots    []uint32

	touched uint32 // keeps the compiler from dropping reads whose purpose is the cache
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
	return s.chunks[i>>s.shift][i&(1<<s.shift-1)*s.words:][:s.words]
}

// probe goes on from a slot to the first that is empty or may be for hash. It returns that slot's place, and
// the number of its record or -1.
func (s *records) probe(hash uint64, at uint32) (place uint32, record int) {
	for mask := uint32(len(s.slots) - 1); ; at++ {
		if slot := s.slots[at&mask]; slot == 0 || (slot^uint32(hash>>32))&^mask == 0 {
			return at, int(slot&mask) - 1
		}
	}
}

// find returns the number of id's record, or -1.
func (s *records) find(id uint64) int {
	if s.count == 0 {
		return -1
	}
	hash := Mix(id)
	for at, i := s.probe(hash, uint32(hash)); ; at, i = s.probe(hash, at+1) {
		if i < 0 || s.at(i).id() == id {
			return i
		}
	}
}

// findAll returns the number of each id's record, in found's memory.
//
// Each id costs two cache misses, and a search that branches on what it has read waits for them one by one.
// So a few ids at a time first have their slots touched, and then their records, in loops with nothing to
// mispredict, where the misses overlap.
func (s *records) findAll(found []int, ids []uint64) []int {
	if found = found[:0]; s.count == 0 {
		return append(found, slices.Repeat([]int{-1}, len(ids))...)
	}
	for ids := range slices.Chunk(ids, overlap) {
		var touched uint32
		for _, id := range ids {
			touched += s.slots[int(Mix(id))&(len(s.slots)-1)]
		}
		for _, id := range ids {
			hash := Mix(id)
			_, i := s.probe(hash, uint32(hash))
			found = append(found, i)
		}
		guesses := found[len(found)-len(ids):]
		for _, i := range guesses {
			r := s.at(max(i, 0))
			touched += r[0] + r[len(r)-1]
		}
		for n, i := range guesses {
			if i >= 0 && s.at(i).id() != ids[n] {
				guesses[n] = s.find(ids[n])
			}
		}
		s.touched = touched
	}
	return found
}

// add makes a record for an id that has none, in room that has been reserved. Its data is undefined.
func (s *records) add(id uint64) record {
	r := s.at(s.count)
	r[0], r[1] = uint32(id), uint32(id>>32)
	s.index(id, s.count)
	s.count++
	return r
}

func (s *records) index(id uint64, i int) {
	hash, mask := Mix(id), uint32(len(s.slots)-1)
	at := uint32(hash)
	for s.slots[at&mask] != 0 {
		at++
	}
	s.slots[at&mask] = uint32(hash>>32)&^mask | uint32(i+1)
}

func (s *records) reindex() {
	for from := 0; from < s.count; from += overlap {
		to := min(from+overlap, s.count)
		for i := from; i < to; i++ {
			s.touched += s.slots[int(Mix(s.at(i).id()))&(len(s.slots)-1)]
		}
		for i := from; i < to; i++ {
			s.index(s.at(i).id(), i)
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
	return nil
}

// remove removes the records that doomed picks, and renumbers the others.
func (s *records) remove(doomed func(record) bool) {
	before := s.count
	for i := s.count - 1; i >= 0; i-- {
		if r := s.at(i); doomed(r) {
			s.count--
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
}

func (s *records) free() {
	for _, chunk := range s.chunks {
		release(chunk)
	}
	release(s.slots)
	s.count, s.chunks, s.slots = 0, nil, nil
}
