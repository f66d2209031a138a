package server

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"os"
	"sync"

	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// A moduleCache has the images that clients have lately sent, by their hash. It is a file without a name, which a server
// shares with its workers: a table of places, the end of the latest image, and a ring of images.
//
// Workers take no turns, and new images overwrite old ones. That costs only a miss, since an image is hashed when it is
// read. For the same reason all errors are ignored, those of a nil file too.
type moduleCache struct {
	file *os.File
	mu   sync.Mutex
}

const (
	cachePlaces = 1 << 20 // of 8 bytes; the file is sparse
	cacheEndAt  = 8 * cachePlaces
	cacheRingAt = cacheEndAt + 8
	cacheBytes  = protocol.MaxImage
)

// A place is a run of the ring.
type place struct{ Start, Bytes uint32 }

func createCacheFile() (*os.File, error) {
	file, err := os.CreateTemp("", "tutti-modules")
	if err != nil {
		return nil, err
	} else if err := os.Remove(file.Name()); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

func tableOffset(hash [sha256.Size]byte) int64 {
	return 8 * int64(binary.LittleEndian.Uint32(hash[:])%cachePlaces)
}

func (c *moduleCache) readPlace(at int64) (p place) {
	var b [8]byte
	_, _ = c.file.ReadAt(b[:], at)
	_, _ = binary.Decode(b[:], binary.LittleEndian, &p)
	return place{min(p.Start, cacheBytes), min(p.Bytes, cacheBytes)}
}

func (c *moduleCache) writePlace(at int64, p place) {
	b, _ := binary.Append(nil, binary.LittleEndian, p)
	_, _ = c.file.WriteAt(b, at)
}

// get returns the image with a hash, or nil.
func (c *moduleCache) get(hash [sha256.Size]byte) []byte {
	p := c.readPlace(tableOffset(hash))
	image := make([]byte, p.Bytes)
	if _, _ = c.file.ReadAt(image, cacheRingAt+int64(p.Start)); sha256.Sum256(image) != hash {
		return nil
	}
	return image
}

func (c *moduleCache) put(hash [sha256.Size]byte, image []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	latest := c.readPlace(cacheEndAt)
	p := place{latest.Start + latest.Bytes, uint32(len(image))}
	if p.Start+p.Bytes > cacheBytes {
		p.Start = 0
	}
	c.writePlace(cacheEndAt, p)
	_, _ = c.file.WriteAt(image, cacheRingAt+int64(p.Start))
	c.writePlace(tableOffset(hash), p)
}
