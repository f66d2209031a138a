package client

import (
	"context"
	"fmt"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/kv/codec"
	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/kv/shard"
)

// A stream is what the store needs of a GPU buffer's device.
type stream interface {
	Alloc(count int, t elem.Type) (buffer.View, error)
	Free(v buffer.View) error
	Copy(ctx context.Context, dst, src buffer.View) error
}

func streamOf(v buffer.View) (stream, error) {
	if s, ok := v.Device().(stream); ok {
		return s, nil
	}
	return nil, fmt.Errorf("the store cannot use memory on %v", v.Device())
}

// copyOn copies between buffers of which one, on, is on a device.
func copyOn(ctx context.Context, on, dst, src buffer.View) error {
	s, err := streamOf(on)
	if err != nil {
		return err
	}
	return s.Copy(ctx, dst, src)
}

func download(ctx context.Context, v buffer.View) (buffer.View, error) {
	host := buffer.FromBytes(make([]byte, v.Size()), v.Type())
	return host, copyOn(ctx, v, host, v)
}

// staysOnDevice reports whether k's value can stay on a GPU: it is nothing but the latest sum.
func (s *Store) staysOnDevice(k *key) bool {
	return len(s.config.Servers) == 0 && !k.Sparse() && k.Optimizer.Name == "" && k.codec.Kind == codec.None && k.Len > 0
}

// doStaged does ops, by way of host memory for the GPU buffers that need that.
func (s *Store) doStaged(ctx context.Context, ops []*op) error {
	var uploads [][2]buffer.View
	for _, o := range ops {
		for _, v := range []*buffer.View{&o.Push, &o.Pull} {
			if v.Device() == nil || s.staysOnDevice(o.key) {
				continue
			}
			mem := protocol.Buffer(v.Size())
			defer protocol.Recycle(mem)
			device, host := *v, buffer.FromBytes(mem, v.Type())
			if *v = host; v == &o.Pull {
				uploads = append(uploads, [2]buffer.View{device, host})
			} else if err := copyOn(ctx, device, host, device); err != nil {
				return err
			}
		}
	}
	err := s.backend.do(ctx, ops)
	for _, pair := range uploads {
		if err == nil {
			err = copyOn(ctx, pair[0], pair[0], pair[1])
		}
	}
	return err
}

// pushOnDevice sums a push into GPU memory of the store's, where the value then resides.
func (l *local) pushOnDevice(ctx context.Context, o *op) error {
	k := o.key
	if k.resident.Device() != o.Push.Device() {
		s, err := streamOf(o.Push)
		if err == nil {
			err = k.vacate()
		}
		if err == nil {
			k.resident, err = s.Alloc(k.Len, k.Elem())
		}
		if err != nil {
			return err
		}
	}
	return l.allReduce(ctx, []buffer.View{k.resident}, []buffer.View{o.Push})
}

// settle copies a value that resides on a GPU to its blocks.
func (l *local) settle(ctx context.Context, k *key) error {
	if k.resident.Device() == nil {
		return nil
	}
	host, err := download(ctx, k.resident)
	if err == nil {
		k.eachBlock(host.Bytes(), func(b *shard.Block, part []byte) {
			l.shardMu.Lock()
			defer l.shardMu.Unlock()
			b.Touch()
			copy(b.Value, part)
		})
	}
	return err
}

// vacate frees the GPU memory in which a value resides.
func (k *key) vacate() error {
	resident := k.resident
	if k.resident = (buffer.View{}); resident.Device() == nil {
		return nil
	}
	return resident.Device().(stream).Free(resident)
}

// pullOnDevice does a pull whose buffer or value is on a GPU.
func (l *local) pullOnDevice(ctx context.Context, o *op) error {
	k := o.key
	if k.resident.Device() != nil && (o.Pull.Device() == nil || o.Pull.Device() == k.resident.Device()) {
		return copyOn(ctx, k.resident, o.Pull, k.resident)
	}
	if err := l.settle(ctx, k); err != nil {
		return err
	}
	host := make([]byte, o.Pull.Size())
	k.eachBlock(host, func(b *shard.Block, part []byte) { copy(part, b.Value) })
	return copyOn(ctx, o.Pull, o.Pull, buffer.FromBytes(host, k.Elem()))
}
